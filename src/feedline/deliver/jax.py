"""JAX: arrays on one device, or global arrays over a sharding."""

import collections
from typing import Any

import jax

from feedline.batch.casting import cast
from feedline.common.tensors import Array, is_tensor
from feedline.deliver.backend import Backend, numbers_in


class Jax(Backend):
    """Delivers JAX arrays on a device or a sharding."""

    transfers = True

    def __init__(self, device: Any) -> None:
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            try:
                device = jax.local_devices(backend=platform)[int(index or 0)]
            except (RuntimeError, IndexError, ValueError) as error:
                raise ValueError(f"JAX has no device {device!r}: {error}") from None
        if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
            raise ValueError(f"device={device!r} is neither a JAX device nor a sharding")
        self._device: Any = device
        if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
            self.shard = _share_of_host(device)

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        array = value if isinstance(value, jax.Array) else numbers_in(value)
        if array is None and is_tensor(value):  # Small floats like bfloat16 go through float32.
            array = value.float().numpy(force=True).astype(str(value.dtype).removeprefix("torch."))
        if array is None:
            return value
        if not isinstance(array, jax.Array):
            array = _narrowed(array, where)
        if not isinstance(self._device, jax.sharding.NamedSharding):
            return jax.device_put(array, self._device)
        sharding = self._sharding(array.ndim if has_rows else 0, where)
        try:
            if sharding.is_fully_addressable:
                return jax.device_put(array, sharding)
            return jax.make_array_from_process_local_data(sharding, array)
        except ValueError as error:
            raise ValueError(
                f"{where}: shape {array.shape} does not split over {sharding.spec} of the mesh "
                f"{dict(sharding.mesh.shape)}. Choose one that does, with last='fill' or 'drop'"
            ) from error

    def _sharding(self, axes: int, where: object) -> Any:
        """The sharding for one field: the loader's partition spec, cut to `axes` entries."""
        if not axes and not self._device.is_fully_addressable:
            raise ValueError(f"{where} has no batch axis to spread over hosts. Set to_device=False")
        spec = jax.sharding.PartitionSpec(*self._device.spec[:axes])
        return jax.sharding.NamedSharding(
            self._device.mesh, spec, memory_kind=self._device.memory_kind
        )


def _share_of_host(sharding: Any) -> tuple[int, int]:
    """This host's (rank, world_size). Hosts that hold the same rows count as one rank."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        raise ValueError(f"a sharding over several hosts must be a NamedSharding, not {sharding}")
    of_rows = jax.sharding.NamedSharding(
        sharding.mesh, jax.sharding.PartitionSpec(*sharding.spec[:1])
    )
    if not _keeps_rows_whole(sharding):
        raise ValueError(
            f"{sharding.spec} splits each row between hosts, and a host loads whole rows. "
            "Shard only the first axis over hosts, and reshard within the step"
        )
    held = collections.defaultdict(set)
    for device, (rows,) in of_rows.devices_indices_map((sharding.mesh.size,)).items():
        held[device.process_index].update(range(sharding.mesh.size)[rows])
    shares = sorted({tuple(sorted(rows)) for rows in held.values()})
    if {len(share) * len(shares) for share in shares} != {sharding.mesh.size}:
        raise ValueError(f"the mesh gives hosts unequal or overlapping rows: {shares}")
    return shares.index(tuple(sorted(held[jax.process_index()]))), len(shares)


def _keeps_rows_whole(sharding: Any) -> bool:
    names = [
        name
        for part in sharding.spec[1:]
        if part
        for name in ([part] if isinstance(part, str) else part)
    ]
    return all(sharding.mesh.local_mesh.shape[name] == sharding.mesh.shape[name] for name in names)


def _narrowed(array: Array, where: object) -> Array:
    """Casts to JAX's dtype with a range check. Without x64, JAX would truncate silently."""
    advice = "Turn on jax_enable_x64, or set to_device=False on the field"
    return cast(array, jax.dtypes.canonicalize_dtype(array.dtype), where, advice=advice)


backend_for = Jax
