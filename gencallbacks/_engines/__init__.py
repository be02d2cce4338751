"""The ways to get a study's runs trained: one after another, stacked, in worker processes, or on a Ray cluster."""
