"""Whether a new file's inputs are like those that a model was made from.

`reference` is what a model's card holds of each input, and `expected` joins that with its schema.
`shifts` finds the changes that make predictions wrong, and `stop` words them. `moves` finds the
smaller ones too, for `nucfl monitor`.
"""
