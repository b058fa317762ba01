"""Agreement between hosts. No device takes part, and an error on one host reaches them all."""

from schemagen.hosts.alarm import Alarm
from schemagen.hosts.channel import Channel
from schemagen.hosts.notice import Notice
from schemagen.hosts.roll_call import RollCall
from schemagen.hosts.service import Alone, Service, device_ids, fingerprint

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
