"""Where copies go: what the elected node writes for each model. Start at `planner`."""
