package Regent::Operation::Part::OwnWrites;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A winner that had stopped replicating before the failover may have taken writes: a person or another manager may have
# opened it. GTIDs bring those to its replicas, but the recorded position lies past them. It cannot be set back, since
# nothing proves that the others lack them: they may be from an earlier reign, or have gone round a ring.

use parent 'Regent::Operation::Part';

use List::Util 'all';
use Regent::Decide::Topology qw(followers is_stopped source_of);
use Regent::Position::File   qw(position reaches);
use Regent::Util::Async 'value_within';

use constant SEARCH_SECONDS => 5;

sub record_stopped ($self, $snapshot) {
    my $record = $self->record;
    for my $row (grep { is_stopped($_) && $_->{binlog} } followers($snapshot, $record->{primary})) {
        my $before = $row->{remembered} // {};
        my $since =
               $before->{channel}
            && !$before->{writes_own}
            && source_of($before) eq $record->{primary}
            && $before->{binlog};
        $record->{found_stopped}{ $row->{id} } = { since => $since || undef, end => $row->{binlog} }
            if $since || !$row->{read_only} || $before->{writes_own};
    }
    return;
}

async sub look_for_skipped ($self) {
    my ($record, $id) = ($self->record, $self->record->{winner});
    my $stopped = ($record->{found_stopped} // {})->{$id} // return;
    return if $record->{skips_writes} || all { $_->{by_gtid} } values $record->{channels}->%*;
    return if await value_within(SEARCH_SECONDS, $self->_has_none($stopped));
    $record->{skips_writes} = 1;
    return $self->note("$id had stopped replicating, and may have taken writes. A replica that is attached by position"
            . q{ does not get those: compare its data, or run 'regent rejoin SERVER --reseed'});
}

# Where it is not known since when to look, what was followed by a replicated transaction is taken to be old.
async sub _has_none ($self, $stopped) {
    my $from = $stopped->{since} // position($stopped->{end}{file}, 4);
    while (my $own = await $self->_next($from, $self->record->{position})) {
        return 0 if $stopped->{since};
        $from = (await $self->_next($own, $stopped->{end}, replicated => 1)) // return 0;
    }
    return 1;
}

# The place of the winner's next transaction, if there is one before $end.
async sub _next ($self, $from, $end, %options) {
    my $places = await $self->server($self->record->{winner})->transactions_after($from, %options);
    my $place  = position(($places->[0] // return) =~ /\A(.*):(\d+)\z/s);
    return reaches($place, $end) ? undef : $place;
}

1;
