"""Find, pin and read the download that a pack is made from."""
