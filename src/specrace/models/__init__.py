"""Model architectures: what each family's config and tensors mean to the native back end."""
