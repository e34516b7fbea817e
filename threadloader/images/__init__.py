"""Everything about pixels: transforms, deferred images, the decoders and the C kernel."""
