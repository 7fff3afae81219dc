package Regent::Operation::Part::Holders;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The servers, at any depth, that have transactions which the winner of a failover still lacks after the rescue.

use parent 'Regent::Operation::Part';

use List::Util                  qw(any first);
use Regent::Decide::Containment qw(applied_by containment has_gtids holding_of progress_of);
use Regent::Decide::Topology    qw(is_deposed is_up row_of source_of);
use Regent::Position 'gtids';
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async 'poll';
use Regent::Util::Error 'fail';

sub _winner ($self) { return $self->operation->replicas->get($self->record->{winner}) }

# Resolves to { row, missing, is_expendable } for each.
async sub of_more ($self) {
    my ($record, $operation) = ($self->record, $self->operation);
    my $old    = $record->{primary};
    my $source = {
        $record->{last_seen}->%{'gtids'},
        server_id => $record->{source_id},
        uuid      => $self->_winner->saved->{source_uuid}
    };
    my %have = (
        flavor   => $self->_winner->row->{flavor},
        gtids    => $self->_winner->row->{gtids},
        by_gtid  => $self->_winner->saved->{by_gtid},
        position => $record->{end},
        complete => 1
    );
    my $own    = holding_of($self->_winner->row, $old, $self->_winner->is_adrift ? () : (position => $record->{end}));
    my @others = await $self->_holdings;

    # GTIDs only grow, so they are read again only if those that it was frozen with fall short.
    $have{gtids} = await $self->winner->current_gtids
        if any { _missing(\%have, $_, $source) } $own, map { $_->[1] } @others;
    fail(applier => 'it has not applied every transaction that it had received') if _missing(\%have, $own, $source);

    my @holders;
    for my $other (@others) {
        my ($row, $holding) = @$other;
        my $missing = _missing(\%have, $holding, $source) // next;

        # What only a broken or delayed replica has received, and that cannot be read from it, does not hold up a
        # failover, unless semi-sync may have promised it to a client.
        my $is_impaired = $row->{channel} && ($row->{channel}{applier_error} || $row->{channel}{delay});
        my $is_expendable =
            $is_impaired && !$record->{semisync}{in_use} && !_missing(\%have, applied_by($row, $old), $source);
        push @holders, { row => $row, missing => $missing, is_expendable => $is_expendable };
    }
    return @holders;
}

# A server with a place in the binlog that cannot be compared may have more.
sub _missing ($have, $holding, $source) {
    my $found = containment($have, $holding, $source);
    return $found->{missing} if $found->{answer} eq 'no';
    return $found->{answer} eq 'unknown'
        && $holding->{position} ? 'transactions up to ' . position_text($holding->{position}) : undef;
}

# Pairs of a row and its holding. Servers that an earlier promotion left aside are of another line.
async sub _holdings ($self) {
    my ($record, $operation) = ($self->record, $self->operation);
    my ($old, $snapshot) = ($record->{primary}, $operation->snapshot);
    my %frozen = map { $_->id => $_ } $operation->rescue->replicas->@*;
    my @holdings;
    for my $row (grep { is_up($_) && $_->{id} ne $record->{winner} && !$record->{foreign}{ $_->{id} } }
        $snapshot->{servers}->@*)
    {
        my $replica = $frozen{ $row->{id} };
        next if !$replica && (is_deposed($snapshot, $row->{id}) || $snapshot->{memory}{behind}{ $row->{id} });
        my $may_have_fragment = $replica && !reaches($record->{end}, progress_of($row));
        my @place = $replica ? () : _place_through_source($snapshot, $row, $old);
        push @holdings, [$row, $may_have_fragment ? await $replica->holding($old) : holding_of($row, $old, @place)];
    }
    return @holdings;
}

# Without GTIDs, a replica of a replica has at least what its source had applied when both were last seen.
sub _place_through_source ($snapshot, $row, $old) {
    my $middle = (row_of($snapshot, source_of($row)) // return)->{remembered} // return;
    return if has_gtids($row) || source_of($middle) ne $old || !reaches(progress_of($row), $middle->{binlog});
    return (position => $middle->{channel}{executed});
}

sub can_serve ($self, $row) {
    my $channel = $row->{channel} // {};
    return 0 if !$self->_winner->saved->{by_gtid} || !$row->{log_bin} || !$row->{log_updates};
    return !$channel->{delay} && !$channel->{applier_error};
}

# With GTIDs, the winner can fetch the rest from a server that has it, with no SSH.
async sub fetch_from ($self, $row, %limit) {
    my ($record, $winner) = ($self->record, $self->_winner);
    $record->{peer} = $row->{id};
    await $self->operation->save;
    my $end    = await $self->_let_apply($row, %limit);
    my $binlog = (await $self->server($row->{id})->progress)->{binlog};

    await $winner->server->stop_replication($winner->saved);
    await $winner->attach($row->{id}, { source_has_all => 1 }, by_gtid => $winner->saved->{by_gtid});
    await $winner->drain({ whole => $binlog, fragment => 1 }, %limit);
    await $winner->point_back($end, { drained => 1 });
    return $end ? $self->operation->rescue->restart_at($end) : ($record->{beyond_end} = 1);
}

# Resolves to the place in the old primary's binlog that it has then reached, if that is known.
async sub _let_apply ($self, $row, %limit) {
    my $peer = first { $_->id eq $row->{id} } $self->operation->rescue->replicas->@*;
    return (await $peer->drain(await($peer->goal), %limit))->{executed} if $peer && !$peer->is_adrift;

    my $channel = $row->{channel};
    return if !$channel || $channel->{applier} ne 'running';
    my $has_applied = async sub {
        $limit{check}->();
        return gtids($row, await $self->server($row->{id})->current_gtids)
            ->contains(gtids($row, $channel->{gtid_received}));
    };
    await poll($limit{patience}, $has_applied) or fail(timeout => "$row->{id} did not apply its relay log");
    return;
}

1;
