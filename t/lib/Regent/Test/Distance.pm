package Regent::Test::Distance;

use v5.26;
use warnings;
use experimental 'signatures';

# A long cable, for kernels without netem: two tap devices, and a process that passes each frame from one to the
# other after a delay. Handshakes and SSH are slowed as they would be by a real one.

use IO::Select;
use List::Util 'max';
use POSIX '_exit';
use Time::HiRes 'time';

use constant { TUNSETIFF => 0x400454ca, TAP_WITHOUT_HEADER => 0x1002, LARGEST_FRAME => 65_536 };

# Returns the id of the process. The devices exist until it ends.
sub lay_cable ($one_name, $other_name, $round_trip) {
    my @ends   = map { _tap($_) } $one_name, $other_name;
    my $parent = $$;
    my $pid    = fork // die "fork: $!";
    return $pid if $pid;
    local @SIG{qw(INT TERM HUP)} = ('DEFAULT') x 3;
    _relay(@ends, $round_trip / 2, $parent);
    return _exit(0);
}

sub _tap ($name) {
    open my $tap, '+<:raw', '/dev/net/tun' or die "/dev/net/tun: $!";    ## no critic (BriefOpen)
    my $request = pack 'Z16 s x22', $name, TAP_WITHOUT_HEADER;
    ioctl $tap, TUNSETIFF, $request or die "cannot make the device $name: $!";
    return $tap;
}

sub _relay ($one, $other, $delay, $parent) {
    my ($select, @on_the_way) = IO::Select->new($one, $other);
    while (getppid == $parent) {
        for my $tap ($select->can_read(@on_the_way ? max(0, $on_the_way[0]{due} - time) : 1)) {
            sysread $tap, my $frame, LARGEST_FRAME or next;
            push @on_the_way, { due => time + $delay, to => $tap == $one ? $other : $one, frame => $frame };
        }
        while (@on_the_way && $on_the_way[0]{due} <= time) {
            my $arrival = shift @on_the_way;
            syswrite $arrival->{to}, $arrival->{frame};
        }
    }
    return;
}

1;
