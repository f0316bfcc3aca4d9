"""For texts, images and audio: the settings of the runtime's reader, and what transformers makes of the same bytes."""
