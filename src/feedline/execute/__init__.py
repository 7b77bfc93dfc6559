"""Where tasks run. Nothing here knows what a task is."""
