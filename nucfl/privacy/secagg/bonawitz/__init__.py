"""Secure aggregation: the server learns a sum over sites, and none of its terms.

This is the protocol of Bonawitz et al. (2017), "Practical Secure Aggregation for
Privacy-Preserving Machine Learning", in its variant for an active adversary. It has had no
outside audit. docs/secure-aggregation.md says what it protects and what it does not.

    Step          The server sends               The site replies
    0 advertise   the roster and the context     two fresh public keys, signed
    1 share       everyone's keys (U1)           Shamir shares of its two secrets, sealed per peer
    2 mask        the shares sealed for it (U2)  its input + a self-mask + a mask for each peer
    3 confirm     who sent an input (U3)         its signature on U3
    4 unmask      those signatures               one share for each peer, never both

The self-masks of U3 and the pairwise masks of U2 - U3 are then all that is left to remove.

Read in this order: values, encoding, shamir, messages, primitives, store, site, server. Nothing
here knows how messages travel, or what the numbers mean.
"""
