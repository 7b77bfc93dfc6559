from feedline.datasets.epochs import FollowsEpochs, has_own_set_epoch

__all__ = ["FollowsEpochs", "has_own_set_epoch"]
