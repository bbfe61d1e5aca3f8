"""The parts of a link, the jamming generator, and the files that store them."""
