"""A site's audit log: how it is written, checked and told in words."""
