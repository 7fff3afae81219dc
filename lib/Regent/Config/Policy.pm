package Regent::Config::Policy;

use v5.26;
use warnings;
use experimental 'signatures';

# What the masterha_* commands, and a monitor that only observes, do differently from `regent`.

use Hash::Util 'lock_ref_keys';

# Each choice, with the way of `regent`.
my %CHOICE = (
    observe            => 0,        # only say what would be done
    seals              => 1,        # a closed primary stops privileged accounts too, and its event scheduler
    ends_idle_clients  => 1,        # a switch ends every session on the old primary, not only those that wait
    waits_for_blockers => 1,        # a switch waits for long writes and locks
    refuses_errant     => 1,        # no switch to a replica with errant transactions
    moves_semisync     => 1,        # the source side of semi-sync moves with the role
    moves_events       => 1,        # and so do scheduled events
    keeps_ring         => 1,        # after a switch in a ring, the winner goes on following the old primary
    stops_kept_channel => 1,        # after a switch with skip_reset_slave, the winner's receiver is stopped too
    demotes_deposed    => 1,        # a former primary is closed at first contact
    reopens            => 1,        # a primary that restarted read-only is opened again
    attaches_laggards  => 1,        # replicas that were left behind are attached, even with auto_rejoin=0
    announces          => 1,        # a monitor tells the routes of the primary that it finds
    stands_by          => 1,        # a monitor waits for another manager's locks, instead of exiting
    publishes_first    => 0,        # the address hook runs before the winner is opened
    opens_winner       => 1,        # otherwise that is left to the hook
    reads_tail         => 1,        # the dead primary's binlog is read
    request            => undef,    # further arguments of an automatic failover
    report             => undef,    # a sub that gives the subject and the body of a report
    before_failover    => undef,    # a sub that may call a failover off
    on_outcome         => undef,    # a sub that is told of each operation's end
);

# Fills in the choices that were not made. An unknown name dies, now or when it is asked for.
sub complete ($policy) {
    $policy->{$_} //= $CHOICE{$_} for keys %CHOICE;
    return lock_ref_keys($policy, keys %CHOICE);
}

1;
