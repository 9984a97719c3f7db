"""Our decoder: its layers, a rank's stage of them, and the packed tokens that they read."""
