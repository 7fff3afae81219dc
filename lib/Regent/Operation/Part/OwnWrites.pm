package Regent::Operation::Part::OwnWrites;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A winner that had stopped replicating before the failover may have taken writes: a person or another manager may have
# opened it. GTIDs bring those to its replicas. By position, they have to be attached before them.

use parent 'Regent::Operation::Part';

use List::Util 'all';
use Regent::Decide::Topology qw(followers is_stopped);
use Regent::Position::File   qw(position reaches);
use Regent::Util::Async 'value_within';

use constant SEARCH_SECONDS => 1;

sub record_stopped ($self, $snapshot) {
    my $record = $self->record;
    for my $row (grep { is_stopped($_) && $_->{binlog} } followers($snapshot, $record->{primary})) {
        my $seen_at = ($row->{remembered} // {})->{binlog};
        $record->{found_stopped}{ $row->{id} } = $seen_at if $seen_at || !$row->{read_only};
    }
    return;
}

# Sets the recorded position back to the winner's first write, if it has logged nothing else since.
async sub include ($self, $row) {
    my ($record, $id) = ($self->record, $self->record->{winner});
    return if !exists(($record->{found_stopped} // {})->{$id}) || all { $_->{by_gtid} } values $record->{channels}->%*;
    my $found = await value_within(SEARCH_SECONDS, $self->_search($record->{found_stopped}{$id}, $row->{binlog}));
    $record->{position} = $found->{start} if $found && $found->{start} && reaches($row->{binlog}, $found->{start});
    return if $found && !$found->{has_others};
    return $self->note("$id had stopped replicating, and may have taken writes that the servers which are attached by"
            . q{ position do not get. Compare their data with it, or run 'regent rejoin SERVER --reseed' for each});
}

# Resolves to the `start` of the own transactions that end the binlog, and whether it `has_others`. If the server was
# never seen before, only a replicated transaction before them shows that they are recent, and where they begin.
async sub _search ($self, $seen_at, $end) {
    my $from = $seen_at // position($end->{file}, 4);
    my %found;
    while (my $own = await $self->_next($from)) {
        if (my $replicated = await $self->_next($own, replicated => 1)) {
            ($from, $found{has_others}) = ($replicated, 1);
            next;
        }
        my $is_recent = $seen_at || await $self->_next($from, replicated => 1);
        return { %found, $is_recent ? (start => $own) : (has_others => 1) };
    }
    return \%found;
}

async sub _next ($self, $from, %options) {
    my $places = await $self->server($self->record->{winner})->transactions_after($from, %options);
    return @$places ? position($places->[0] =~ /\A(.*):(\d+)\z/s) : undef;
}

1;
