"""For texts, images and audio: the files of the runtime's reader, the samples, and what a library takes."""
