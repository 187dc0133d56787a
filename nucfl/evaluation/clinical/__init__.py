"""The measures of a risk model that clinical journals ask for, from one summed histogram."""
