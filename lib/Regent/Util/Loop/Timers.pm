package Regent::Util::Loop::Timers;

use v5.26;
use warnings;
use experimental 'signatures';

# The loop's timer queue, which would otherwise read the wall clock for itself.

use parent 'IO::Async::Internals::TimeQueue';

use Time::HiRes 'clock_gettime';

# Linux's monotonic clock that also counts a suspend of the machine. Older versions of Time::HiRes lack the name.

use constant CLOCK_BOOTTIME => 7;

sub clock () { return clock_gettime(CLOCK_BOOTTIME) }

sub fire ($self, @) { return $self->SUPER::fire(now => clock()) }

1;
