"""Joins training, recording, the store, the analysis and the displays into one study."""
