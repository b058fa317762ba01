"""Agreement between hosts. No device takes part, and an error on one host reaches them all."""

from schemagen.hosts.channel import Alone, Channel, Service, device_ids, fingerprint
from schemagen.hosts.news import Alarm, Notice, RollCall

__all__ = [
    "Alarm",
    "Channel",
    "Notice",
    "RollCall",
    "Service",
    "alone",
    "device_ids",
    "fingerprint",
    "main",
]

main = Channel("main", Service())  # For the thread that runs the training loop.
alone = Channel("alone", Alone())  # For a call that any host may make by itself.
