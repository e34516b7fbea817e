"""All that is behind `cache=`: its size, its store, and how files and pixels get in and out."""
