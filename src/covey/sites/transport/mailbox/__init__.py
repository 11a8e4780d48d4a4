"""A folder that nobody need trust, through which a study goes round by round.

A site's first letter has a fresh public key. Each order has all the sites' keys, and a round's
requests. Each reply has the masked uploads, and the site's key for the next round. So a round is
one visit.
"""
