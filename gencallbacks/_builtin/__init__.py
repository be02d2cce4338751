"""What `gencallbacks.data` and `gencallbacks.models` need beside torch: folders of images, and pretrained networks."""
