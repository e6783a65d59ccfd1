"""The operations of `BatchedDict`, one mixin per topic."""
