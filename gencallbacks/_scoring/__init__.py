"""From a module to one score and one loss per example."""
