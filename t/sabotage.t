#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# A check is worth what it has been seen to catch. Each sabotage takes one safeguard out of the product, and the
# simulation must then break the invariant that the safeguard is there for.

use List::Util 'first';
use Symbol 'qualify_to_ref';
use Test::More;
use Regent::Test::Simulation::Batch 'histories';

use constant { BATCH => 6, MOST_SEEDS => 300 };

# The invariant, what is taken out, a plot in which that matters, the sub that is replaced, and its replacement, which
# is given the original.
my @SABOTAGES = (
    [
        'one writer', 'the old primary is called fenced, and left alone',
        'freeze',
        'Regent::Act::Fence::close_primary',
        sub ($, $fence) { Future->done($fence->add(process_gone => 'or so it says')) }
    ],
    [
        'one writer', 'a promotion by hand is overlooked',
        'promotion_by_hand',
        'Regent::Decide::Topology::was_opened_by_hand',
        sub (@) { 0 }
    ],
    [
        'no acknowledged write lost',
        'a missing acker does not hold the failover up',
        'stranger',
        'Regent::Decide::Failover::_lone_acker',
        sub (@) { () }
    ],
    [
        'a true verdict',
        'the binlog counts as read to its end',
        'power_cut',
        'Regent::Decide::Verdict::_is_read_to_end',
        sub (@) { 1 }
    ],
    [
        'one writer', 'a short pause leaves the evidence standing',
        'brief_pause',
        'Regent::State::Watch::note_pause',
        sub (@) { 0 }
    ],
    [
        'a primary in the end',
        'a primary that restarts is not reopened',
        'restart',
        'Regent::Service::Comeback::_needs_reopening',
        sub (@) { 0 }
    ],
    [
        'full strength in the end',
        'nothing is rejoined',
        'crash',
        'Regent::Service::Repairs::_next_rejoin',
        sub (@) { undef }
    ],
    [
        'full strength in the end',
        'nothing is rewound',
        'rewind',
        'Regent::Operation::Part::Rewind::doubt_about_clients',
        sub (@) { +{ text => 'who knows' } }
    ],
    [
        'no acknowledged write lost',
        'a rewind needs no proof',
        'power_cut',
        'Regent::Operation::Part::Rewind::doubt_about_clients',
        sub (@) { () }
    ],
    [
        'green means ready',
        'the status keeps quiet about what would block a failover',
        'crash',
        'Regent::Service::Desk::status_of',
        sub ($original, @snapshot) { +{ $original->(@snapshot)->%*, blockers => [] } }
    ],
);

sub first_breach ($invariant, $plot) {
    for my $batch (0 .. MOST_SEEDS / BATCH - 1) {
        my @broken = map { $_->{broken} // () } histories([$batch * BATCH + 1 .. ($batch + 1) * BATCH], plot => $plot);
        return (first { /\): \Q$invariant\E:/ } @broken) // next;
    }
    return;
}

for my $sabotage (@SABOTAGES) {
    my ($invariant, $what, $plot, $name, $replacement) = @$sabotage;
    my $glob     = qualify_to_ref($name);
    my $original = *$glob{CODE} // die "there is no $name\n";
    local *$glob = sub (@arguments) { $replacement->($original, @arguments) };
    my $breach = first_breach($invariant, $plot);
    ok $breach, "'$invariant' breaks if $what";
    note $breach // '';
}

done_testing;
