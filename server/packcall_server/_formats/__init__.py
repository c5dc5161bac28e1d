"""Values as JSON, images and tensor files, the same for every way in."""
