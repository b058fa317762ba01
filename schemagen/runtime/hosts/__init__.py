"""Agreement between hosts. No device takes part, and an error on one host reaches them all."""

from schemagen.runtime.hosts.alarm import Alarm
from schemagen.runtime.hosts.channel import Channel
from schemagen.runtime.hosts.notice import Notice
from schemagen.runtime.hosts.service import Alone, Service, device_ids, fingerprint

__all__ = ["Alarm", "Channel", "Notice", "Service", "alone", "device_ids", "fingerprint", "main"]

main = Channel("main", Service())  # For the thread that runs the training loop.
alone = Channel("alone", Alone())  # For a call that any host may make by itself.
