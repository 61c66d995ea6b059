"""Every comparison that decides a result goes through here, so that a parity check can watch."""

import torch
from torch import Tensor


class Referee:
    """Decides by the contract. `ids` name the candidates that the values belong to."""

    def above(
        self, what: str, values: Tensor, limit: Tensor | float, ids: Tensor, by: int = -1
    ) -> Tensor:
        """Which values exceed the limit. `by` is the id of the box they were measured against."""
        return values > limit

    def order(self, what: str, values: Tensor, ids: Tensor) -> Tensor:
        """Positions from the highest value down. `ids` ascend, so the lowest wins a tie."""
        return torch.sort(values, descending=True, stable=True).indices

    def best(self, what: str, values: Tensor, ids: Tensor) -> int:
        """The first position of `order`."""
        return int(values.argmax())

    def best_classes(self, values: Tensor) -> Tensor:
        """For each anchor of `values` [N,C], the lowest class that has its highest value."""
        return values.max(dim=1).indices
