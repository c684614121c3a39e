"""curry inside other tools. Each module imports its own tool only."""
