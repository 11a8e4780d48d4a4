"""What a site's staff can look at: the protocol, a rehearsal, and the site's own part of a
round."""
