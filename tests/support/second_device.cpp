// The allocator, generators and kernel of the simulated GPU. second_device.py compiles and loads it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>
#include <unistd.h>
#include <set>
using namespace c10;
using at::Tensor;
using Names = std::set<std::string>;
using torch::jit::Stack;
// From libtorch_python, whose header would need Python's.
struct _object* THPGenerator_Wrap(const at::Generator&);

// The layout of Python's `Device`.
struct State {
  int64_t count, capacity, tf32, kernels, waits, uploads, allocated[8], peak[8], reserved[8], touched[8];
  double noise;
};
static State state;
static DeviceType kind;
static DispatchKey key;
static pid_t owner = 0;
static std::mutex books;
static thread_local DeviceIndex current = 0;

// The first process that uses the device owns it. Its forks cannot.
static void claim() {
  owner = owner ? owner : getpid();
  TORCH_CHECK(owner == getpid(), "Cannot re-initialize ", kind, " in forked subprocess (simulated)");
}

// ---- Memory

struct Block { DataPtr host; int64_t bytes; DeviceIndex index; };

// Books host memory as the device's.
static DataPtr adopt(DataPtr host, int64_t bytes, DeviceIndex index) {
  claim();
  std::lock_guard lock(books);
  TORCH_CHECK(index < state.count, "CUDA error: invalid device ordinal");
  if (state.allocated[index] + bytes > state.capacity) {
    TORCH_CHECK(kind == kCUDA, "MPS backend out of memory (simulated). Tried to allocate ", bytes, " bytes.");
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", bytes, " bytes (simulated).");
  }
  state.allocated[index] += bytes;
  state.peak[index] = std::max(state.peak[index], state.allocated[index]);
  state.reserved[index] = std::max(state.reserved[index], state.allocated[index]);
  state.touched[index] = 1;
  auto release = [](void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(books);
    state.allocated[block->index] -= block->bytes;
  };
  void* data = host.get();
  return {data, new Block{std::move(host), bytes, index}, release, Device(kind, index)};
}

static struct : Allocator {
  DataPtr allocate(size_t bytes) override { return adopt(GetCPUAllocator()->allocate(bytes), bytes, current); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// A pointer to a storage's memory, which keeps that alive.
static DataPtr borrowed(const Storage& own) {
  return {const_cast<void*>(own.data()), new Storage(own), [](void* it) { delete static_cast<Storage*>(it); }, kCPU};
}

// A tensor on this memory, with another's shape, type and flags.
static Tensor like(const Tensor& model, DataPtr memory, Allocator* resizer, DispatchKey backend) {
  Storage storage(Storage::use_byte_size_t(), model.storage().nbytes(), std::move(memory), resizer, true);
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(backend), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// A CPU tensor on the same memory.
static Tensor on_host(const Tensor& tensor) {
  return like(tensor, borrowed(tensor.storage()), GetCPUAllocator(), DispatchKey::CPU);
}

// The memory of a CPU kernel's result, as the device's.
static DataPtr memory_of(const Tensor& result, Device device) {
  return adopt(borrowed(result.storage()), result.storage().nbytes(), device.index());
}

static Tensor on_device(const Tensor& result, Device device) {
  TORCH_CHECK_TYPE(kind != kMPS || (result.scalar_type() != kDouble && result.scalar_type() != kComplexDouble),
      "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64 (simulated).");
  return like(result, memory_of(result, device), &allocator, key);
}

// ---- Random numbers

// A seed gives other numbers here than on the CPU.
struct DeviceGenerator : GeneratorImpl {
  static constexpr uint64_t salt = 0x5eed5eed;
  at::Generator host = at::detail::createCPUGenerator(default_rng_seed_val ^ salt);
  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl(Device(kind, index), DispatchKeySet(key)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ salt); }
  uint64_t current_seed() const override { return host.current_seed() ^ salt; }
  uint64_t seed() override { return host.seed() ^ salt; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& value) override { host.unsafeGetGeneratorImpl()->set_state(value); }
  intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto other = new DeviceGenerator(device_.index());
    other->host = host.clone();
    return other;
  }
};
static auto& generators = *new std::vector<at::Generator>;

// ---- What torch asks a backend

template <DeviceType Kind> struct Guard : impl::NoOpDeviceGuardImpl<Kind> {
  Device getDevice() const override { return {Kind, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { if (device.has_index()) current = device.index(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override { Device old = getDevice(); setDevice(device); return old; }
  DeviceIndex deviceCount() const noexcept override { return state.count; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override { state.waits++; }
};

template <DeviceType Kind, class Interface> struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return kind == Kind; }
  bool isAvailable() const override { return kind == Kind; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return state.count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  const at::Generator& getDefaultGenerator(DeviceIndex i) const override { return generators.at(i < 0 ? current : i); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<DeviceGenerator>(index); }
};

// ---- The kernel

static const Names products{"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "convolution_backward"};
static const Names waiting{"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"};
// These only describe memory, and the CPU's kernels do that for any device.
static const Names describing{"resize_", "set_", "is_set_to"};

template <class F> static void each_tensor(IValue& value, F&& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      each_tensor(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

static Tensor rounded_to_tf32(const Tensor& tensor) {
  return tensor.scalar_type() != kFloat ? tensor : tensor.view(kInt).add(0x1000).bitwise_and(~0x1FFF).view(kFloat);
}

static void add_noise(const Tensor& result) {
  static auto fresh = at::detail::createCPUGenerator(getpid());
  auto by_shape = [&] { return at::detail::createCPUGenerator(get_hash(result.sizes().vec())); };
  if (!result.is_floating_point()) return;
  auto factor = result.new_empty(result.sizes(), kFloat);
  result.mul_(factor.normal_(1, state.noise, at::globalContext().deterministicAlgorithms() ? by_shape() : fresh));
}

static void kernel(const OperatorHandle& op, Stack* stack) {
  claim();
  const auto& parameters = op.schema().arguments();
  const auto& returns = op.schema().returns();
  const std::string name = op.schema().name().substr(strlen("aten::"));
  const size_t first = stack->size() - parameters.size();
  auto argument = [&](size_t i) -> IValue& { return (*stack)[first + i]; };
  auto is_written = [](const Argument& each) { return each.alias_info() && each.alias_info()->isWrite(); };
  auto on_cpu = [&] { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack); };
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  impl::ExcludeDispatchKeyGuard no_autocast(autocast_dispatch_keyset);

  // The device is that of the first argument that has one.
  std::optional<Device> found;
  for (size_t i = 0; i < parameters.size() && !found; i++) {
    if (argument(i).isDevice() && argument(i).toDevice().type() == kind) found = argument(i).toDevice();
    each_tensor(argument(i), [&](const Tensor& tensor) {
      if (!found && tensor.device().type() == kind) found = tensor.device();
      return tensor;
    });
  }
  const Device device(kind, found && found->has_index() ? found->index() : current);
  const DeviceGuard selected(device);
  const bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
  if (is_view || describing.count(name)) return on_cpu();
  if (name == "record_stream") return torch::jit::drop(*stack, parameters.size());

  const bool copies = name == "copy_" || name == "_foreach_copy_";
  state.kernels += !name.starts_with("empty");
  state.waits += waiting.count(name) || (name == "copy_" && argument(0).toTensor().is_cpu());
  state.uploads += name == "copy_" && argument(1).toTensor().is_cpu() && !argument(2).toBool();

  struct Lent { Tensor own, host; bool written; };
  std::vector<Lent> lent;
  bool has_generator = false;
  for (size_t i = 0; i < parameters.size(); i++) {
    const bool written = is_written(parameters[i]), indexes = parameters[i].name() == "indices" && argument(i).isList();
    each_tensor(argument(i), [&](const Tensor& tensor) {
      // As on CUDA, a CPU tensor may be a scalar that is only read, or an index in square brackets.
      const bool excused = tensor.is_cpu() && (!found || indexes || (tensor.dim() == 0 && !written));
      TORCH_CHECK(copies || excused || tensor.device() == device,
          "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
          tensor.device(), "! (argument ", parameters[i].name(), " of ", name, ")");
      state.waits += indexes && tensor.scalar_type() == kBool;
      if (tensor.is_cpu()) return tensor;
      lent.push_back({tensor, on_host(tensor), written});
      return lent.back().host;
    });
    if (argument(i).isDevice()) argument(i) = Device(kCPU);
    if (parameters[i].name() == "generator") {
      at::Generator given = argument(i).isNone() ? generators[device.index()] : argument(i).toGenerator();
      const DeviceType wanted = found ? kind : kCPU, its = given.device().type();
      TORCH_CHECK(its == wanted, "Expected a '", wanted, "' device type for generator but found '", its, "'");
      argument(i) = given.get<DeviceGenerator>()->host;
      has_generator = true;
    }
  }

  if (products.count(name)) {
    const bool convolves = name.starts_with("conv") && at::globalContext().userEnabledCuDNN();
    const auto family = convolves ? at::Float32Op::CONV : at::Float32Op::MATMUL;
    const auto flag = at::globalContext().float32Precision(at::Float32Backend::CUDA, family);
    const bool of_integers = isIntegralType(lent[0].own.scalar_type(), true);
    TORCH_CHECK(kind != kCUDA || !of_integers, "\"", name, "_cuda\" not implemented for integers");
    for (size_t i = 0; i < parameters.size() && state.tf32 && flag == at::Float32Precision::TF32; i++) {
      const bool is_added = parameters[i].name() == "bias" || (i == 0 && name.find("add") != name.npos);
      if (!is_added && !is_written(parameters[i])) each_tensor(argument(i), rounded_to_tf32);
    }
  }
  // CUDA's BatchNorm and softmax take mixes of half and single precision that the CPU's do not.
  if (name.starts_with("native_batch_norm") && argument(3).isTensor() && argument(3).toTensor().dtype() == kFloat) {
    for (size_t i = 0; i < parameters.size(); i++) {
      const bool is_parameter = parameters[i].name() == "weight" || parameters[i].name() == "bias";
      if (is_parameter) each_tensor(argument(i), [](const Tensor& tensor) { return tensor.to(kFloat); });
    }
  }
  if ((name == "_softmax" || name == "_log_softmax") && argument(2).toBool()) {
    argument(0) = argument(0).toTensor().to(kFloat);
    argument(2) = false;
  }
  if (name.ends_with("softmax_backward_data")) argument(3) = argument(0).toTensor().scalar_type();

  if (!has_generator && op.hasTag(at::Tag::nondeterministic_seeded)) {
    // Fused dropout takes no generator, so the device's state is lent to the CPU's. One number is skipped, since
    // CUDA's masks are not those that `bernoulli_` would draw.
    at::Generator cpu = at::detail::getDefaultCPUGenerator(), own = generators[device.index()];
    const Tensor saved = cpu.get_state();
    cpu.set_state(own.get_state());
    cpu.get<at::CPUGeneratorImpl>()->random();
    on_cpu();
    own.set_state(cpu.get_state());
    cpu.set_state(saved);
  } else {
    on_cpu();
  }

  // A kernel may have resized its `out`.
  for (auto& [own, host, written] : lent) {
    if (!written) continue;
    if (host.storage().data() != own.storage().data()) {
      own.storage().set_data_ptr_noswap(memory_of(host, device));
      own.storage().set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != own.sizes())
      own.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  for (size_t i = 0; i < returns.size(); i++) {
    each_tensor((*stack)[first + i], [&](const Tensor& result) {
      if (state.noise && products.count(name)) add_noise(result);
      for (auto& each : lent) if (each.host.is_same(result)) return each.own;
      return is_written(returns[i]) ? result : on_device(result, device);
    });
  }
}

// ---- For Python

extern "C" State* install(bool mps, int count) {
  kind = mps ? kMPS : kCUDA, key = mps ? DispatchKey::MPS : DispatchKey::CUDA, state.count = count;
  for (int index = 0; index < count; index++) generators.push_back(at::make_generator<DeviceGenerator>(index));
  SetAllocator(kind, &allocator, 255);
  if (mps) impl::DeviceGuardImplRegistrar(kind, new Guard<kMPS>);
  else impl::DeviceGuardImplRegistrar(kind, new Guard<kCUDA>);
  // torch makes each backend's hooks once and cannot replace them. They hold no data, so ours fit in their place.
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks<kMPS, at::MPSHooksInterface>;
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks<kCUDA, at::CUDAHooksInterface>;
  // Attention is computed from its parts, never by a fused kernel.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr([](auto...) -> int64_t { return 0; });
  // Every operator that has kernels by device, and those that choose a device's code by themselves.
  const Names choosing{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  struct : WarningHandler { void process(const Warning&) override {} } silence;
  WarningUtils::WarningHandlerGuard overriding_is_meant(&silence);
  auto library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const auto& name : Dispatcher::singleton().getAllOpNames()) {
    const auto op = Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || op->hasKernelForDispatchKey(key) || choosing.count(name.name))
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
  }
  return &state;
}

extern "C" bool in_bad_fork() { return owner && owner != getpid(); }
extern "C" void initialise() { owner = owner ? owner : getpid(); }
extern "C" int exchange_device(int index) { return std::exchange(current, index < 0 ? current : index); }
extern "C" _object* default_generator(int index) { return THPGenerator_Wrap(generators.at(index)); }
