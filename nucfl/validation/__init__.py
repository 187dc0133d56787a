"""Cross-validation of a regression, by folds of every site's rows or by whole sites."""
