"""From run folders to tables and arms."""
