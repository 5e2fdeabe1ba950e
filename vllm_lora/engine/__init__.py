"""A request's life: validate, tokenise, step, detokenise."""
