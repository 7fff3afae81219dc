package Regent::Node::Clock;

use v5.26;
use warnings;
use experimental 'signatures';

# What the helper uses of Time::HiRes, which perl-base lacks. It reads the same clock either way, since a guard's
# lease is renewed by whichever helper runs later.

use Config '%Config';
use Exporter 'import';

our @EXPORT_OK = qw(CLOCK_MONOTONIC clock_gettime sleep);

use constant CLOCK_MONOTONIC => 1;
use constant HAS_HIRES       => !!eval { require Time::HiRes };

my %SYSTEM_CALL = ('x86_64-linux-gnu' => 228, 'aarch64-linux-gnu' => 113);

my $SYSTEM_CALL = $SYSTEM_CALL{ $Config{archname} =~ s/-thread-multi\z//r };
die "Can't locate Time/HiRes.pm\n" if !HAS_HIRES && !$SYSTEM_CALL;

sub clock_gettime ($clock) {
    return Time::HiRes::clock_gettime($clock) if HAS_HIRES;
    my $time = pack 'q q', 0, 0;
    syscall($SYSTEM_CALL, 0 + $clock, $time) == 0 or die "cannot read the clock: $!\n";
    my ($seconds, $nanoseconds) = unpack 'q q', $time;
    return $seconds + $nanoseconds / 1e9;
}

sub sleep ($seconds) { return select undef, undef, undef, $seconds }    ## no critic (ProhibitSleepViaSelect)

1;
