package Regent::Operation::Failover;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Replaces a failed primary. The record starts with: primary, diagnosis, host (see Regent::Examination), and
# the request (manual, to, accept_loss).

use parent 'Regent::Operation::Promotion';

use List::Util    qw(first sum0);
use Regent::Async qw(background failure_of now settle_all wall_time within);
use Regent::Decide::Election 'progress_of';
use Regent::Decide::Failover qw(holders_of_more plan_failover);
use Regent::Decide::Topology qw(is_up row_of);
use Regent::Decide::Verdict 'verdict';
use Regent::Error qw(error_kind error_text fail);
use Regent::Examination;
use Regent::Feed 'feed';
use Regent::Fence;
use Regent::Haste;
use Regent::Position::File qw(position_text reaches);

# `snapshot` starts as the one on which the diagnosis was made.
use Class::Tiny 'snapshot', {
    examination => sub ($self) { Regent::Examination->new(cluster => $self->cluster, id => $self->record->{primary}) }
};

use constant { FREEZE_SECONDS => 3, MOST_RETURNS => 5 };

sub kind  ($self) { return 'failover' }
sub steps ($self) { return qw(lock freeze decide fence collect power_off catch_up confirm promote open repoint events) }

sub can_be_undone ($self) { return !$self->record->{position} }

sub haste ($self) { return Regent::Haste->new(operation => $self) }

sub fence ($self) { return $self->{fence} //= Regent::Fence->new(cluster => $self->cluster, record => $self->record) }

# A refusal that can be seen now is made now, before anything has been touched.
async sub step_lock ($self) {
    my ($record, $snapshot) = ($self->record, $self->snapshot);
    my $plan = $self->plan($snapshot);
    $self->refuse_if($plan->{refusals});
    await $self->take_locks($plan->{replicas}->@*);

    my $memory = $self->memory->data;
    @$record{qw(replicas voters votes fences excluded)} = (@$plan{qw(replicas voters votes)}, [], {});
    @$record{qw(lease guard_voters assured_from)}       = @$memory{qw(guard guard_voters assured_from)};
    $self->record_settings($snapshot, row_of($snapshot, $record->{primary}));
    await $self->save;
    return "promotion $record->{number}, " . @{ $plan->{replicas} } . ' replicas locked';
}

async sub step_freeze ($self) {
    my $record = $self->record;
    my @rows   = grep { $_->{channel} } map { row_of($self->snapshot, $_) } $record->{replicas}->@*;
    my $hangs  = $record->{diagnosis}{name} ne 'crashed';
    $self->{last_probe} = background($self->examination->answers) if !$record->{winner} && !$record->{host}{answers};
    my @errors = await settle_all(
        map {
            within(
                FREEZE_SECONDS,
                $self->replica($_->{id})->freeze($_->{channel}, source_hangs => $hangs),
                'it was not frozen'
            )
        } @rows
    );
    $self->{unfrozen}  = { map { $errors[$_] ? ($rows[$_]{id} => error_text($errors[$_])) : () } 0 .. $#rows };
    $self->{frozen_at} = now;
    await $self->_look;
    return join ', ', map { $_->id . ' at ' . position_text(progress_of($_->row)) } $self->rescue->replicas->@*;
}

async sub step_decide ($self) {
    my $record = $self->record;
    fail(refused => "$record->{primary} answers again")
        if !$record->{winner}
        && !$record->{host}{answers}
        && ($record->{host}{answers} = await $self->{last_probe});

    $self->{probed_at} = now if !$record->{winner};

    my $plan = $self->plan($self->snapshot);
    if (!$plan->{winner} && $record->{accept_loss} && !$record->{lossy}++) {
        delete $record->{excluded}->@{ ($record->{short} // [])->@* };
        $plan = $self->plan($self->snapshot);
    }
    $self->refuse_if($plan->{refusals});
    delete $record->{peer};
    @$record{qw(winner reason passed_over semisync)} = @$plan{qw(winner reason passed_over semisync)};
    $self->record_absent($self->snapshot);
    $record->{absent}{$_} = $self->{unfrozen}{$_} for keys $self->{unfrozen}->%*;
    $self->log->info("$_ is passed over: $plan->{passed_over}{$_}") for sort keys $plan->{passed_over}->%*;
    return "$plan->{winner} is elected: $plan->{reason}";
}

async sub step_fence ($self) {
    my $record = $self->record;
    $record->{withdrawing} = 1;
    await $self->save;
    if (!$record->{withdrawn}) {
        await $self->_confirm_lock;
        await $self->cluster->routes->withdraw($self->change);
        $record->{withdrawn} = 1;
    }
    await $self->_confirm_lock if $record->{host}{process} ne 'gone';
    await $self->fence->close_primary;
    return $self->fence->text;
}

async sub step_collect ($self) {
    my ($record, $rescue) = ($self->record, $self->rescue);
    return if $record->{peer};
    my $winner = $self->replica($record->{winner});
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
            && sub { $self->{early_feed} = background($self->_apply($winner, [@_])) } || undef);
    await $rescue->extend;
    $rescue->on_growing(undef);
    $self->log->warning($_) for $rescue->problems;

    # The rules against losing data were waived on the strength of this binlog.
    if ($record->{host}{binlog} && !$record->{tail}{complete}) {
        $record->{host}{binlog_whole} = 0;
        $self->refuse_if([grep { $_->{code} =~ /lone_acker|max_loss/ } $self->plan($self->snapshot)->{refusals}->@*]);
    }
    my @extracts = grep { $_->{transactions} } $record->{extracts}->@*;
    await $self->save if @extracts;
    return join(', ', map { "$_->{transactions} transactions from $_->{source}" } @extracts)
        || 'no log has more than the winner';
}

# After the rescue, since a host that is powered off has no binlog to read.
async sub step_power_off ($self) {
    my ($record, $fence) = ($self->record, $self->fence);
    if ($self->server($record->{primary})->config->{shutdown_script} && !$fence->holds('powered_off')) {
        await $self->_confirm_lock;
        $record->{irreversible} = 1;
        my $code = await $self->cluster->routes->power_off($self->change);
        $fence->add(
            powered_off => $code ? 'shutdown_script ended its process' : 'shutdown_script powered its host off');
        @{ $record->{host} }{qw(binlog reachable answers)} = (0, 0, 0) if !$code;
        return $fence->text;
    }
    return if $fence->is_proved;
    fail(refused => "$record->{primary} could not be fenced")
        if $record->{host}{answers} || $self->cluster->config->get('require_fence');
    await $fence->wait_out_lease($self->{frozen_at}) if $self->_majority_is_frozen;
    return $fence->text;
}

async sub step_catch_up ($self) {
    my $record = $self->record;
    my $winner = $self->replica($record->{winner});
    $record->{missing} = [];
    await $self->_settle_early_feed;
    await $self->_apply_logs($winner) if !$record->{peer};

    my @ahead = await $self->_holders_of_more;
    if (my $peer = first { $self->_can_serve($_) } @ahead) {
        await $self->_replicate_from($self->replica($peer->{id}));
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

# A supervisor may have restarted the old primary meanwhile, and clients may have written to it.
async sub step_confirm ($self) {
    my ($record, $fence) = ($self->record, $self->fence);
    my $was_just_silent =
           $fence->holds('ackers_frozen')
        && $record->{diagnosis}{name} eq 'silent'
        && now < ($self->{probed_at} // 0) + 0.25;
    return
           if !$record->{host}{reachable}
        && !$record->{host}{answers}
        && ($fence->holds('powered_off') || $was_just_silent);
    my $answers = $fence->holds('demoted') ? Future->done(0) : $self->examination->answers;
    my $gained  = $record->{collected} && !$record->{peer} && !$record->{starved} ? await $self->rescue->extend : 0;
    my $is_back = await $answers;
    await $self->_compare_with_demoted                   if $fence->holds('demoted') && !$gained;
    return "$record->{primary} has written nothing more" if !$is_back                && !$gained;

    fail(refused => "$record->{primary} keeps coming back") if ++$record->{returns} > MOST_RETURNS;
    $record->{host} = await $self->examination->host_facts($self->snapshot, answers => $is_back);
    return ("$record->{primary} " . ($is_back ? 'is back' : 'has written more'), 'fence');
}

# A primary that answers, and has transactions that could not be collected, is better reopened than replaced.
async sub _compare_with_demoted ($self) {
    my $record = $self->record;
    my $later =
        $record->{end}
        ? await $self->server($record->{primary})->transactions_after($record->{end})
        : ['an unknown place'];
    return if !@$later;
    my $text = "$record->{primary} is back, with transactions from $later->[0] on that could not be collected";
    fail(refused => $text)
        if !$record->{position} && !$record->{accept_loss} && $record->{diagnosis}{name} ne 'rewound';
    return push $record->{missing}->@*, $text;
}

async sub step_promote ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    if (!$record->{position}) {
        await $self->_confirm_lock;
        await $self->record_position;
        await $self->save;
        $self->{is_unopened} = 1;
    }
    my $channel = $record->{channels}{ $record->{winner} };
    await $winner->forget_source($channel)
        if !$winner->config->{skip_reset_slave} && !$record->{skip_repoint} && grep { $_->{name} eq $channel->{name} }
        (await $winner->channels)->@*;

    my $text = 'replicas attach at ' . position_text($record->{position});
    return $text if !$self->wants_ackers;
    await $winner->set_semisync($record->{wanted_semisync});
    $self->{is_unopened} = 0;
    $self->adopt_winner;
    my $ackers = await $self->attach_ackers($self->ACKER_SECONDS,
        map { $self->move($_) } grep { !$self->{unfrozen}{$_} } $self->acker_ids);
    return "$text; $ackers semi-sync ackers attached";
}

sub other_replicas ($self) {
    return grep { !$self->record->{absent}{$_} } $self->SUPER::other_replicas;
}

# Before a winner was chosen, the failover is undone and decided afresh; after that, it goes on.
async sub step_take_over ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    $self->snapshot(await $cluster->snapshot);
    $self->check_journal_against($self->snapshot, !!$record->{position});
    await $self->_confirm_lock if !$record->{position};
    await $self->take_locks(grep { $self->server($_)->is_locked } $record->{replicas}->@*);
    fail(cancelled => 'the manager stopped before a winner was chosen') if !$record->{winner};

    my $answers = await $self->examination->answers(1);
    $record->{host} = await $self->examination->host_facts($self->snapshot, answers => $answers)
        if !$record->{position} || $answers;
    $self->rescue->forget_lost_files;
    if ($record->{position}) {
        await $self->_look;
        if ($answers) {
            await $self->fence->close_primary;
            await $self->_compare_with_demoted
                if $self->fence->holds('demoted') && !$record->{semisync}{proves_nothing_lost};
        }
        return ('the winner may already take writes', $record->{opened} ? 'repoint' : 'promote');
    }
    await $self->_leave_peer;
    await $self->step_freeze;

    return ('the winner had not been opened', 'decide');
}

# If the trouble is the winner's, another replica may do.
async sub recover ($self, $error) {
    my ($record, $kind) = ($self->record, error_kind($error));
    my $is_winners =
        $self->{current} =~ /\A(?:collect|catch_up)\z/ || $self->{current} eq 'promote' && $self->{is_unopened};
    die $error if !$is_winners || $kind =~ /\A(?:bug|cancelled|mismatch|store)\z/ || $record->{refusals};
    await $self->_confirm_lock;
    delete @$record{qw(position gtids)};
    my $reason = $record->{excluded}{ $record->{winner} } = 'it could not catch up: ' . error_text($error);
    push $record->{short}->@*, $record->{winner} if $kind ne 'applier';
    $self->log->warning("$record->{winner}: $reason");
    await failure_of($self->_leave_peer);
    await $self->_end_haste;
    await $self->_look;
    return 'decide';
}

async sub undo ($self, $error) {
    my $record = $self->record;
    if ($record->{position}) {
        $self->adopt_winner;
        return 'failed';
    }
    await $self->_confirm_lock;
    await $self->_end_haste;
    await $self->put_replicas_back(source_alive => $record->{host}{answers});
    $self->memory->set(closed => { operation => $record->{id}, semisync => $record->{wanted_semisync} })
        if $record->{withdrawing};
    return
           $record->{irreversible}
        || $record->{withdrawn}
        || $record->{notes}->@* ? 'failed' : $record->{winner} ? 'undone' : 'refused';
}

async sub step_repoint ($self) {
    my $record = $self->record;
    await $self->_end_haste;
    $self->note("$record->{primary} is not fenced: if it is alive, clients that reach it can still write there")
        if !$record->{fences}->@*;
    $record->{verdict} = verdict($record);
    $self->note("transactions were lost: $record->{verdict}{reason}") if $record->{verdict}{name} eq 'lost';
    $self->memory->set(last_failover => $record->{started} + $record->{opened_after}) if !$record->{manual};
    return await $self->SUPER::step_repoint;
}

sub conclude ($self) {
    background($_->call('release')->else_done) for grep { $_->is_ready } $self->cluster->all_nodes;
    return Future->done;
}

sub plan ($self, $snapshot) {
    my $record = $self->record;
    return plan_failover(
        $snapshot,
        row_of($snapshot, $record->{primary}),
        $record->%{qw(manual to accept_loss excluded lossy host)}
    );
}

# Reads the frozen replicas. One whose receiver still runs is not frozen, and counts as unreachable.
async sub _look ($self) {
    my $record   = $self->record;
    my $snapshot = $self->snapshot(await $self->cluster->snapshot(quick => 1, skip => $record->{primary}));
    my %is_part  = map { $_ => 1 } $record->{replicas}->@*;
    my @frozen;
    for my $row (grep { ($_->{channel} // {})->{source} && $_->{channel}{source} eq $record->{primary} }
        $snapshot->{servers}->@*)
    {
        my $trouble = $self->{unfrozen}{ $row->{id} }
            // (!$is_part{ $row->{id} } || $row->{channel}{receiver} ne 'stopped') && 'it was not frozen';
        if ($trouble) { @$row{qw(state error locked channel)} = ('down', $trouble, 0, undef); next }
        push @frozen, $self->replica($row->{id});
        $frozen[-1]->hold($row);
    }
    $self->rescue->replicas(\@frozen);
    return;
}

sub _confirm_lock ($self) {
    my $record = $self->record;
    my @ids    = $record->{votes} ? $record->{voters}->@* : $record->{replicas}->@*;
    return $self->cluster->lock->confirm($record->{votes} || 1, map { $self->server($_) } @ids);
}

sub _majority_is_frozen ($self) {
    my %is_frozen = map { $_->id => 1 } $self->rescue->replicas->@*;
    my @voters    = ($self->record->{guard_voters} // [])->@*;
    return 2 * (grep { $is_frozen{$_} } @voters) > @voters;
}

sub _patience ($self) {
    return (
        check =>
            sub { $self->check_cancelled; fail(cancelled => 'the failover has moved on') if $self->{is_giving_up} },
        patience => $self->winner->config->{catch_up_timeout}
    );
}

async sub _drain ($self, $winner) {
    my ($executed, $received) = $winner->row->{channel}->@{qw(executed received)};
    my $backlog = !$executed ? 0 : $received->{pos} - ($executed->{file} eq $received->{file} ? $executed->{pos} : 0);
    await $self->haste->relax_durability($winner->row) if $backlog > Regent::Haste::LARGE_BACKLOG;
    return await $winner->drain(await($winner->goal), $self->_patience);
}

async sub _apply ($self, $winner, $extracts) {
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

async sub _end_haste ($self) {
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

    my $fed = eval { await feed($winner, $channel, await $self->rescue->extracts_from($channel->{executed})) };
    if (my $error = $@) {
        die $error if !$record->{lossy} || error_kind($error) eq 'lock';
        push $record->{missing}->@*,
            'the transactions up to ' . position_text($record->{end}) . ' could not be applied: ' . error_text($error);
        $channel           = await $winner->drain(undef, $self->_patience);
        $record->{end}     = $channel->{executed};
        $record->{starved} = 1;
        $self->rescue->restart_at($channel->{executed});
    }
    return $fed && await $winner->drain({ whole => $fed }, $self->_patience);
}

async sub _holders_of_more ($self) {
    my $record = $self->record;
    my @others = grep { $_->id ne $record->{winner} } $self->rescue->replicas->@*;
    my $winner = { $self->replica($record->{winner})->row->%*, (await $self->winner->progress)->%* };
    my %whole;
    for my $replica (grep { !reaches($record->{end}, progress_of($_->row)) } @others) {
        $whole{ $replica->id } = ((await $replica->goal) // {})->{whole};
    }
    my @holders = holders_of_more([map { $_->row } @others], $winner, $record->{end}, \%whole);
    fail(applier => 'it has not applied every transaction that it had received')
        if holders_of_more([$self->replica($record->{winner})->row],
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

async sub _leave_peer ($self) {
    delete $self->record->{peer} // return;
    my $winner = $self->replica($self->record->{winner});
    await $winner->server->stop_replication($winner->saved);
    return await $winner->point_back(undef);
}

# With GTIDs, the winner can fetch the rest from a replica that has it, with no SSH.
async sub _replicate_from ($self, $peer) {
    my $record = $self->record;
    my $winner = $self->replica($record->{winner});
    $record->{peer} = $peer->id;
    await $self->save;
    my $end    = (await $peer->drain(await($peer->goal), $self->_patience))->{executed};
    my $binlog = (await $peer->server->progress)->{binlog};

    await $winner->server->stop_replication($winner->saved);
    await $winner->attach($peer->server->config, by_gtid => $winner->saved->{by_gtid});
    await $winner->drain({ whole => $binlog, fragment => 1 }, $self->_patience);
    await $winner->point_back($end);
    $self->rescue->restart_at($end);
    return;
}

1;
