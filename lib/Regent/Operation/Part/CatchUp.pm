package Regent::Operation::Part::CatchUp;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Brings the winner of a failover level with everything that survives.

use parent 'Regent::Operation::Part';

use List::Util qw(first sum0);
use Regent::Operation::Part::Feed 'feed';
use Regent::Operation::Part::Haste;
use Regent::Operation::Part::Holders;
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Async    qw(background failure_of settle_all value_within);
use Regent::Util::Error    qw(error_kind error_text fail);

use Class::Tiny {
    haste   => sub ($self) { Regent::Operation::Part::Haste->new(operation => $self->operation) },
    holders => sub ($self) { Regent::Operation::Part::Holders->new(operation => $self->operation) },
};
use Regent::Util::Printable 'counted';

use constant MOST_NAMED => 10;

# Only reads, so it need not wait until the winner is certain.
sub look_at_winner ($self) {
    return $self->{is_level} = value_within(1, $self->_replica($self->record->{winner})->is_level);
}

async sub collect ($self) {
    my ($record, $rescue) = ($self->record, $self->_rescue);
    return if $record->{peer};
    my $winner = $self->_replica($record->{winner});
    my $from   = await $self->_place_of($winner);
    if (!$from) {
        fail(gap => q{its place in the old primary's binlog is not known})
            if $record->{host}{binlog} && !$record->{lossy} && !$record->{forgoes_feed};
        $rescue->restart_at(undef);
        return 'nothing can be collected: the winner has no position';
    }
    if ($record->{forgoes_feed}) {
        $rescue->restart_at($from);
        return 'nothing is collected, since no replica can be fed';
    }
    my $leads_on =
        $record->{base} && reaches($record->{collected}, $from) && !await failure_of($rescue->extracts_from($from));
    $rescue->restart_at($from) if !$leads_on;

    # With a large difference, the applier starts on it while the rest is still being read.
    my $may_feed_early = !$record->{extracts}->@* && reaches($from, $record->{base}) && !$winner->is_adrift;
    $rescue->on_growing(
        $may_feed_early
        ? sub { $self->{early_feed} = background($self->_feed_early($winner, [@_])) }
        : undef
    );

    # A winner with nothing left to apply is stopped meanwhile. Neither may be left running if the other fails.
    my $stopping = (await $self->{is_level}) ? $winner->stop_level : Future->done;
    my ($error) = grep { defined } await settle_all($stopping, $rescue->extend);
    $rescue->on_growing(undef);
    die $error if $error;
    $self->log->warning($_) for $rescue->problems;

    my $has_tail = $record->{host}{binlog} && $record->{tail}{complete};
    if ($record->{host}{binlog} && !$has_tail) {
        $record->{host}{binlog_whole} = 0;
        $self->operation->refuse_loss;
    }
    my $lead_ins = $has_tail ? 0 : await $self->_collect_for_laggards;
    my @extracts = grep { $_->{transactions} } $record->{extracts}->@*;
    await $self->operation->save if @extracts || $lead_ins;
    return join(', ', map { counted($_->{transactions}, 'transaction') . " from $_->{source}" } @extracts)
        || 'no log has more than the winner';
}

# When no replica can be fed, the failover goes on as if no log could be read, and the loss rules say whether it may.
sub forgo_feed ($self) {
    my $record = $self->record;
    $record->{forgoes_feed} = [map { $_->{path} } grep { $_->{transactions} } $record->{extracts}->@*];
    delete $record->{excluded}->@{ $record->{unfed}->@* };
    $self->_rescue->restart_at(undef);
    return $self->note('no replica could take in the rescued transactions; they are kept in ' . join ', ',
        $record->{forgoes_feed}->@*);
}

async sub _place_of ($self, $winner) {
    $winner->place((await $self->_rescue->place_of($winner->row)) // $winner->place) if $winner->is_adrift;
    my $goal = await $winner->goal;
    return $goal->{whole} if $goal;
    my $place = (await $winner->drain(undef, $self->_patience))->{executed};
    $winner->expect($place) if $place;
    return $place;
}

# Feeding, parking and promoting all discard relay logs. Where those are all that a replica without GTIDs can catch
# up from, what it needs is kept first, and so outlives this manager. Resolves to the number of such copies.
async sub _collect_for_laggards ($self) {
    my ($record, $rescue) = ($self->record, $self->_rescue);
    my $can_be_asked = $self->_replica($record->{winner})->row->{log_updates};
    my @laggards =
        grep { !($_->saved->{by_gtid} && $can_be_asked) && !$record->{foreign}{ $_->id } } $rescue->replicas->@*;
    my @goals = await Future->needs_all(map { value_within(1, $_->goal) } @laggards);
    my ($furthest_back) = sort { compare_positions($a, $b) } map { $_->{whole} } grep { defined } @goals;
    await failure_of($rescue->extracts_from($furthest_back)) if $furthest_back;
    return scalar $record->{lead_ins}->@*;
}

async sub apply ($self) {
    my ($record, $holders) = ($self->record, $self->holders);
    $record->{missing} =
        [$record->{host}{replaced} ? "what $record->{primary} wrote after its binlog was reset or restored" : ()];
    push $record->{missing}->@*, "what was cut from the binlog of $record->{primary}"
        if ($record->{past_the_cut} // {})->{ $record->{winner} };
    await $self->_settle_early_feed;
    await $self->_apply_logs($self->_replica($record->{winner})) if !$record->{peer};

    my @ahead = await $holders->of_more;
    if (my $peer = first { $holders->can_serve($_->{row}) } @ahead) {
        await $holders->fetch_from($peer->{row}, $self->_patience);
        @ahead = await $holders->of_more;
    }
    for my $holder (@ahead) {
        my $text = "$holder->{row}{id} has $holder->{missing} that could not be collected";
        fail(gap => $text) if !$record->{lossy} && !$holder->{is_expendable};
        push $record->{missing}->@*, $text;
    }
    await $self->haste->put_back($record->{winner});
    return "$record->{winner} has applied everything up to " . position_text($record->{end});
}

# Resolves to the number of transactions that have turned up since.
sub collect_more ($self) {
    my $record = $self->record;
    return Future->done(0) if !$record->{collected} || grep { $_ } @$record{qw(peer starved forgoes_feed)};
    return $self->_rescue->extend;
}

sub _replica ($self, $id) { return $self->operation->replicas->get($id) }

sub _rescue ($self) { return $self->operation->rescue }

sub _patience ($self) {
    return (
        check => sub {
            $self->operation->check_cancelled;
            fail(cancelled => 'the failover has moved on') if $self->{is_giving_up} || $self->record->{outcome};
        },
        patience    => $self->winner->config->{catch_up_timeout},
        on_obstacle => sub ($obstacle) { $self->_face($obstacle) },
    );
}

# A winner that cannot apply gives way to one that can. If there is none, only a person can cut the wait short.
async sub _face ($self, $obstacle) {
    my $id    = $self->record->{winner};
    my $other = $self->operation->runner_up;
    fail(obstacle => $obstacle) if $other && !$other->{obstacle};
    $self->operation->tell_wait("$id, where $obstacle");
    return if $self->{has_told}{$id}++;

    my %is_own   = map { $_ => 1 } $self->winner->own_ids;
    my $sessions = await $self->winner->sessions->else_done([]);
    my @clients  = map { "$_->{id} ($_->{user}\@$_->{host})" } grep { !$is_own{ $_->{id} } } @$sessions;
    splice @clients, MOST_NAMED if @clients > MOST_NAMED;
    return $self->cluster->alert(
        obstacle =>
            "the failover waits for $id: $obstacle. End that session with KILL, or run 'regent abort'; the sessions there are "
            . join(', ', @clients),
        'error'
    );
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

async sub leave_peer ($self) {
    delete $self->record->{peer} // return;
    my $winner = $self->_replica($self->record->{winner});
    await $winner->server->stop_replication($winner->saved);
    return await $winner->point_back(undef, { source_has_all => 1 });
}

async sub _drain ($self, $winner) {
    my ($executed, $received) = $winner->row->{channel}->@{qw(executed received)};
    my $is_same_file = $executed && $received && $executed->{file} eq $received->{file};
    my $backlog      = $executed && $received ? $received->{pos} - ($is_same_file ? $executed->{pos} : 0) : 0;
    if ($backlog > Regent::Operation::Part::Haste::LARGE_BACKLOG) {
        await $self->haste->relax_durability($winner->row);
        $self->haste->read_ahead($winner->row);
    }
    return await $winner->drain(await($winner->goal), $self->_patience);
}

async sub _feed_early ($self, $winner, $extracts) {
    $self->{was_fed_early} = 1;
    my $channel = await $self->_drain($winner);
    await $self->haste->relax_durability($winner->row);
    await $self->haste->add_workers($winner->row);
    $self->haste->read_ahead($winner->row);
    my $fed = await feed($winner, $channel, $extracts);
    return $fed && await $winner->drain({ whole => $fed }, $self->_patience);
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
    my $fed = eval { await $self->_feed($winner, $channel) };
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

# The relay log of a winner that is adrift was not applied, so the extracts must have all of it.
async sub _feed ($self, $winner, $channel) {
    my $record   = $self->record;
    my $extracts = await $self->_rescue->extracts_from($channel->{executed});
    return await feed($winner, $channel, $extracts) if !$winner->is_adrift;
    my %relay = (position => $winner->row->{channel}{received} // $channel->{executed});
    return await feed($winner, $channel, $extracts,
        { copy => { position => $record->{collected} }, relay => \%relay, written_off => $record->{lossy} });
}

1;
