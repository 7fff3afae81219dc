package Regent::Operation::Part::CatchUp;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Brings the winner of a failover level with everything that survives.

use parent 'Regent::Operation::Part';

use Class::Tiny { haste => sub ($self) { Regent::Operation::Part::Haste->new(operation => $self->operation) } };

use List::Util qw(first sum0);
use Regent::Decide::Election 'progress_of';
use Regent::Decide::Failover 'holders_of_more';
use Regent::Operation::Part::Feed 'feed';
use Regent::Operation::Part::Haste;
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async    qw(background failure_of);
use Regent::Util::Error    qw(error_kind error_text fail);

async sub collect ($self) {
    my ($record, $rescue) = ($self->record, $self->_rescue);
    return if $record->{peer};
    my $winner = $self->_replica($record->{winner});
    my $goal   = await $winner->goal;
    my $from   = $goal ? $goal->{whole} : (await $winner->drain(undef, $self->_patience))->{executed};
    if (!$from) {
        fail(gap => q{its place in the old primary's binlog is not known})
            if $record->{host}{binlog} && !$record->{lossy};
        $rescue->restart_at(undef);
        return 'nothing can be collected: the winner has no position';
    }

    $rescue->restart_at($from)
        if !$record->{base} || !reaches($record->{collected}, $from) || await failure_of($rescue->extracts_from($from));

    # With a large difference, the applier starts on it while the rest is still being read.
    $rescue->on_growing(!$record->{extracts}->@*
            && reaches($from, $record->{base})
            && sub { $self->{early_feed} = background($self->_feed_early($winner, [@_])) } || undef);
    await $rescue->extend;
    $rescue->on_growing(undef);
    $self->log->warning($_) for $rescue->problems;

    # The rules against losing data were waived on the strength of this binlog.
    if ($record->{host}{binlog} && !$record->{tail}{complete}) {
        $record->{host}{binlog_whole} = 0;
        $self->operation->refuse_loss;
    }
    my @extracts = grep { $_->{transactions} } $record->{extracts}->@*;
    await $self->operation->save if @extracts;
    return join(', ', map { "$_->{transactions} transactions from $_->{source}" } @extracts)
        || 'no log has more than the winner';
}

# Resolves to the number of transactions that have turned up since.
sub collect_more ($self) {
    my $record = $self->record;
    return $record->{collected} && !$record->{peer} && !$record->{starved} ? $self->_rescue->extend : Future->done(0);
}

async sub apply ($self) {
    my $record = $self->record;
    my $winner = $self->_replica($record->{winner});
    $record->{missing} = [];
    await $self->_settle_early_feed;
    await $self->_apply_logs($winner) if !$record->{peer};

    my @ahead = await $self->_holders_of_more;
    if (my $peer = first { $self->_can_serve($_) } @ahead) {
        await $self->_replicate_from($self->_replica($peer->{id}));
        @ahead = await $self->_holders_of_more;
    }
    for my $row (@ahead) {
        my $text =
            "$row->{id} has transactions up to " . position_text(progress_of($row)) . ' that could not be collected';
        fail(gap => $text) if !$record->{lossy} && !$self->_is_expendable($row);
        push $record->{missing}->@*, $text;
    }
    await $self->haste->put_back($record->{winner});
    return "$record->{winner} has applied everything up to " . position_text($record->{end});
}

sub _replica ($self, $id) { return $self->operation->replicas->get($id) }
sub _rescue  ($self)      { return $self->operation->rescue }

sub _patience ($self) {
    return (
        check => sub {
            $self->operation->check_cancelled;
            fail(cancelled => 'the failover has moved on') if $self->{is_giving_up} || $self->record->{outcome};
        },
        patience => $self->winner->config->{catch_up_timeout}
    );
}

async sub _drain ($self, $winner) {
    my ($executed, $received) = $winner->row->{channel}->@{qw(executed received)};
    my $backlog = !$executed ? 0 : $received->{pos} - ($executed->{file} eq $received->{file} ? $executed->{pos} : 0);
    await $self->haste->relax_durability($winner->row) if $backlog > Regent::Operation::Part::Haste::LARGE_BACKLOG;
    return await $winner->drain(await($winner->goal), $self->_patience);
}

async sub _feed_early ($self, $winner, $extracts) {
    $self->{was_fed_early} = 1;
    my $channel = await $self->_drain($winner);
    await $self->haste->relax_durability($winner->row);
    await $self->haste->add_workers($winner->row);
    my $fed = await feed($winner, $channel, $extracts);
    return $fed && await $winner->drain({ whole => $fed }, $self->_patience);
}

# If it failed, the winner goes on from wherever it got to.
async sub _settle_early_feed ($self) {
    my $error = await failure_of(delete $self->{early_feed} // return);
    return $error && $self->log->warning('the early feed ended: ' . error_text($error));
}

async sub end_haste ($self) {
    $self->{is_giving_up} = 1;
    await $self->_settle_early_feed;
    $self->{is_giving_up} = 0;
    for my $id (sort keys(($self->record->{hastened} // {})->%*)) {
        my $error = await failure_of($self->haste->put_back($id));
        $self->note("unless it has restarted, $id still has sync_binlog=0 and innodb_flush_log_at_trx_commit=2: "
                . error_text($error))
            if $error;
    }
    return;
}

async sub _apply_logs ($self, $winner) {
    my $record  = $self->record;
    my $channel = await $self->_drain($winner);
    return                                if !$channel->{executed};
    $record->{end} = $channel->{executed} if reaches($channel->{executed}, $record->{end});

    # If the source of an early feed broke off, the winner has more than the kept extracts, which then lead nowhere.
    $self->_rescue->restart_at($channel->{executed})
        if $self->{was_fed_early} && !reaches($record->{collected}, $channel->{executed});

    await $self->haste->relax_durability($winner->row)
        if sum0(map { $_->{transactions} } $record->{extracts}->@*) >=
        Regent::Operation::Part::Haste::MANY_TRANSACTIONS;
    my $fed = eval { await feed($winner, $channel, await $self->_rescue->extracts_from($channel->{executed})) };
    if (my $error = $@) {
        die $error if !$record->{lossy} || error_kind($error) eq 'lock';
        push $record->{missing}->@*,
            'the transactions up to ' . position_text($record->{end}) . ' could not be applied: ' . error_text($error);
        $channel           = await $winner->drain(undef, $self->_patience);
        $record->{end}     = $channel->{executed};
        $record->{starved} = 1;
        $self->_rescue->restart_at($channel->{executed});
    }
    return $fed && await $winner->drain({ whole => $fed }, $self->_patience);
}

async sub _holders_of_more ($self) {
    my $record = $self->record;
    my @others = grep { $_->id ne $record->{winner} } $self->_rescue->replicas->@*;
    my $winner = { $self->_replica($record->{winner})->row->%*, (await $self->winner->progress)->%* };
    my %whole;
    for my $replica (grep { !reaches($record->{end}, progress_of($_->row)) } @others) {
        $whole{ $replica->id } = ((await $replica->goal) // {})->{whole};
    }
    my @holders = holders_of_more([map { $_->row } @others], $winner, $record->{end}, \%whole);
    fail(applier => 'it has not applied every transaction that it had received')
        if holders_of_more([$self->_replica($record->{winner})->row],
        $winner, $record->{end}, { $record->{winner} => $record->{end} });
    return @holders;
}

sub _can_serve ($self, $row) {
    my $channel = $row->{channel};
    return
           $self->record->{channels}{ $self->record->{winner} }{by_gtid}
        && $row->{log_bin}
        && $row->{log_updates}
        && !$channel->{delay}
        && !$channel->{applier_error};
}

# Transactions that only a broken or delayed replica has received, and that cannot be read from it, do not hold
# up a failover, unless semi-sync may have promised them to a client.
sub _is_expendable ($self, $row) {
    my $channel = $row->{channel};
    return
           ($channel->{applier_error} || $channel->{delay})
        && !$self->record->{semisync}{in_use}
        && reaches($self->record->{end}, $channel->{executed});
}

async sub leave_peer ($self) {
    delete $self->record->{peer} // return;
    my $winner = $self->_replica($self->record->{winner});
    await $winner->server->stop_replication($winner->saved);
    return await $winner->point_back(undef, { source_has_all => 1 });
}

# With GTIDs, the winner can fetch the rest from a replica that has it, with no SSH.
async sub _replicate_from ($self, $peer) {
    my $record = $self->record;
    my $winner = $self->_replica($record->{winner});
    $record->{peer} = $peer->id;
    await $self->operation->save;
    my $end    = (await $peer->drain(await($peer->goal), $self->_patience))->{executed};
    my $binlog = (await $peer->server->progress)->{binlog};

    await $winner->server->stop_replication($winner->saved);
    await $winner->attach($peer->id, { drained => 1 }, by_gtid => $winner->saved->{by_gtid});
    await $winner->drain({ whole => $binlog, fragment => 1 }, $self->_patience);
    await $winner->point_back($end, { drained => 1 });
    $self->_rescue->restart_at($end);
    return;
}

1;
