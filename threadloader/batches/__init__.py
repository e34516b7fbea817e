"""Where a batch lives: host buffers, pinning and the way to the device."""
