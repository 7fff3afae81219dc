package Regent::Operation::Switch;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Moves a live primary. The record starts with the request: to, kill_blockers, wait (seconds), detach_old.

use parent 'Regent::Operation::Part::Promotion';

use List::Util               qw(max min);
use Regent::Decide::Switch   qw(blocker_text blockers plan_switch);
use Regent::Decide::Topology qw(find_primary is_up row_of);
use Regent::Observe::Account 'replication_password';
use Regent::Operation::Part::Follower 'points_at';
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Async    qw(background delay failure_of now poll settle_all value_within within);
use Regent::Util::Error    qw(error_kind error_text fail);

use constant { WAIT_SECONDS => 10, BLOCKER_AGE => 1, UNSEAL_SECONDS => 0.5 };

sub kind  ($self) { return 'switch' }
sub steps ($self) { return qw(lock prepare withdraw block catch_up promote open retire repoint events) }

sub can_be_undone ($self) { return !$self->record->{opening} }

sub _is_ring ($self) { return (($self->record->{old_channel} // {})->{source} // '') eq $self->record->{winner} }

sub old ($self) { return $self->server($self->record->{primary}) }

# Also for --dry-run: it only reads.
async sub plan ($self) {
    my $record   = $self->record;
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot(patience => 3);
    $snapshot->{settings}{tolerant} = $self->cluster->policy->{lenient};
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => "cannot tell which server is the primary: $why") if !$primary;
    fail(refused => "the primary is now $primary->{id}, not $record->{primary}")
        if ($record->{primary} //= $primary->{id}) ne $primary->{id};

    my $plan = plan_switch($snapshot, $primary, to => $record->{to});
    $plan->{blockers} = [is_up($primary) ? await $self->_blockers : ()];
    if ($plan->{winner} && !$record->{detach_old} && !$primary->{channel}) {
        $self->{password} = eval { await replication_password($self->cluster, $snapshot, $plan->{winner}) };
        push $plan->{refusals}->@*, { code => 'no_password', text => error_text($@) } if $@;
    }
    return $plan;
}

async sub step_lock ($self) {
    my $record = $self->record;
    my $plan   = await $self->plan;
    $self->refuse_if($plan->{refusals});
    @$record{qw(winner reason passed_over replicas)} = @$plan{qw(winner reason passed_over replicas)};
    await $self->take_locks($record->{primary}, $plan->{replicas}->@*);

    my $primary = row_of($self->{snapshot}, $record->{primary});
    $primary->{events} = await $self->old->enabled_events->else_done(undef);
    $self->record_settings($self->{snapshot}, $primary);
    $self->record_absent($self->{snapshot});
    $record->{was_open}    = $primary->{read_only} ? 0 : 1;
    $record->{was_sealed}  = $primary->{sealed};
    $record->{old_channel} = $primary->{channel};
    $record->{host}        = { directories => [$primary->{binlog_dir}], reachable => 1, binlog => 0 };
    $self->replica($_)->row(row_of($self->{snapshot}, $_)) for $record->{replicas}->@*;
    return "$record->{winner} is elected: $record->{reason}";
}

# Everything slow happens here, while writes still flow.
async sub step_prepare ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    await Future->needs_all(map { $cluster->node($_)->start } @$record{qw(primary winner)})
        if $self->old->config->{vip};

    my ($deadline, $told) = (now + ($record->{wait} // WAIT_SECONDS), '');
    while (my @obstacles = await $self->_obstacles) {
        my $text = join "\n  ", '', @obstacles;
        fail(refused => "the switch would be held up by:$text\nWait, or use --kill-blockers to end sessions")
            if now >= $deadline;
        $self->log->info("waiting for:$text") if $told ne $text =~ tr/0-9//dr;
        $told = $text =~ tr/0-9//dr;
        await $self->bounded(1, delay(0.1), 'waiting');
    }
    await $self->old->prepare_write_lock(lenient => $cluster->policy->{lenient});
    return 'nothing holds the switch up';
}

async sub step_withdraw ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    $record->{withdrawing}    = 1;
    $record->{newest_session} = await $self->old->newest_session;
    await $self->save;
    return if !$self->old->config->{master_ip_online_change_script};
    await $cluster->lock->confirm(2, $self->old, $self->winner);
    $self->{blocked_at} = now;
    await $cluster->routes->withdraw($self->change(abort => $self->abort));
    return "clients are told to leave $record->{primary}";
}

# Undoing takes a moment too, and belongs inside switch_timeout.
async sub step_block ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $timeout = $old->config->{switch_timeout};

    # In a ring, the old primary's binlog would grow again before its other replicas have left it. Its applier
    # is stopped first, since it would wait for the write lock.
    await $old->stop_replication($record->{old_channel}) if $record->{old_channel};
    $self->{blocked_at} //= now;
    $self->{deadline} = now + $timeout - min 0.25, $timeout / 5;
    await $self->_in_time($old->set_scheduler(0), "$record->{primary} did not answer") if $self->moves_events;
    await $self->_in_time($old->forbid_writes(lenient => $self->cluster->policy->{lenient}),
        'running writes did not finish');
    await $self->_in_time($old->hold_write_lock(lenient => $self->cluster->policy->{lenient}),
        'running writes did not finish')
        if !$record->{skip_lock};
    $self->rescue->restart_at((await $self->_in_time($old->progress, "$record->{primary} did not answer"))->{binlog});
    return "$record->{primary} takes no writes; it ends at " . position_text($record->{end});
}

async sub step_catch_up ($self) {
    my $record = $self->record;
    my $winner = $self->replica($record->{winner});
    my $check  = sub {
        $self->check_cancelled;
        fail(timeout => "$record->{winner} did not catch up within switch_timeout")
            if now > $self->{deadline} || $self->{undoing};
    };
    $self->{moves}{ $record->{winner} } = background($self->_level($winner, check => $check, patience => 60));
    await $self->_in_time($self->{moves}{ $record->{winner} }, "$record->{winner} did not catch up");
    await $self->_in_time(Future->needs_all($self->_confirm_end, $self->record_position), 'the servers did not answer');
    return "$record->{winner} has applied everything";
}

async sub step_promote ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $text = 'replicas attach at ' . position_text($record->{position});

    if ($self->wants_ackers) {
        await $self->save;
        await $self->_in_time($self->winner->set_semisync($record->{wanted_semisync}),
            "$record->{winner} did not answer");
        my @moves     = map { $self->move($_) } $self->acker_ids;
        my $needs_old = @moves < $record->{wanted_semisync}{acks} && !$record->{detach_old};

        # A MariaDB server stays locked until the address has moved, so the first commits wait for it a moment.
        $record->{late_acker} = $needs_old && $old->dialect->needs_lock_to_block;
        push @moves, $self->_retire if $needs_old && !$record->{late_acker};
        $text .=
            '; ' . (await $self->attach_ackers(max(0, $self->{deadline} - now), @moves)) . ' semi-sync ackers attached'
            if !$record->{late_acker};
    }
    if ($old->config->{vip}) {

        # Clients must hear that their connections are gone while the address is still there.
        await $self->_in_time($old->end_clients, "$record->{primary} did not answer");
        await $self->_in_time($self->cluster->routes->remove_address($self->change), 'the address was not removed');
    }
    $self->check_cancelled;
    @$record{qw(opening step)} = (1, 'open');
    await $self->save->on_fail(sub (@) { delete $record->{opening} });
    return $text;
}

async sub step_open ($self) {
    my $text = await $self->SUPER::step_open;
    $self->record->{blocked_for} = 0 + sprintf '%.4f', now - $self->{blocked_at} if $self->{blocked_at};
    return $text;
}

async sub step_retire ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    my $error = await failure_of($self->_retire);
    $self->note("$record->{primary} was not made a replica: " . error_text($error)) if $error;
    await $self->attach_ackers($self->ACKER_SECONDS, $self->_retire, map { $self->move($_) } $self->acker_ids)
        if $self->wants_ackers && ($record->{late_acker} || $error);

    # In a ring of two, the winner goes on following the old primary.
    my $channel = $record->{channels}{ $record->{winner} };
    if    ($self->_is_ring && !$error) { await $self->replica($record->{winner})->start }
    elsif (!$winner->config->{skip_reset_slave} && grep { $_->{name} eq $channel->{name} }
        (await $winner->channels)->@*)
    {
        await $winner->forget_source($channel);
    }
    return                                   if $error;
    return "$record->{primary} is read-only" if $record->{detach_old};
    $record->{attached} = [$record->{primary}];
    return "$record->{primary} is a replica";
}

async sub step_take_over ($self) {
    my $record   = $self->record;
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot;
    $self->check_journal_against($snapshot, $record->{opening} && !$record->{old_channel});
    await $self->take_locks(grep { $self->server($_)->is_locked } $record->{primary}, $record->{replicas}->@*);
    $self->replica($_->{id})->row($_) for grep { is_up($_) } map { row_of($snapshot, $_) } $record->{replicas}->@*;
    fail(cancelled => 'the manager stopped before the new primary was opened') if !$record->{opening};

    # The old primary may have restarted, writable, and its write lock died with the manager.
    my $old    = row_of($snapshot, $record->{primary});
    my $winner = row_of($snapshot, $record->{winner});
    $self->note("$old->{id} cannot be reached; it was read-only when last seen") if !is_up($old);
    await $self->old->demote if is_up($old) && (!$old->{read_only} || !$old->{channel});
    if (   is_up($old)
        && is_up($winner)
        && $winner->{read_only}
        && !compare_positions($winner->{binlog}, $record->{position}))
    {
        await $self->_confirm_end->on_fail(sub (@) { delete $record->{opening} });
    }
    $self->{password} = await replication_password($self->cluster, $snapshot, $record->{winner})->else_done(undef);
    return ('the winner may already take writes', 'open');
}

async sub undo ($self, $error) {
    my $record = $self->record;
    if ($record->{opening}) {
        await failure_of($self->old->release_write_lock);
        $self->adopt_winner;
        return 'failed';
    }
    $self->{undoing} = 1;

    # Lifting MariaDB's seal ends all new sessions, and a receiver whose login is ended may stop for good. The wait is
    # short, since the old primary may need an acker before it gets that far.
    my $unsealed = Future->new;
    my $restore  = background($self->_restore_replicas(value_within(UNSEAL_SECONDS, $unsealed)));
    my $reopened = await failure_of($self->_reopen_old($unsealed));
    $unsealed->done if !$unsealed->is_ready;
    await $restore;
    if ($reopened) {
        die $reopened if error_kind($reopened) eq 'lock';
        $self->memory->set(closed => { operation => $record->{id}, semisync => $record->{wanted_semisync} })
            if $record->{was_open};
        $self->note("$record->{primary} could not be reopened: " . error_text($reopened));
    }
    return $record->{notes}->@* ? 'failed' : 'undone';
}

sub follow_winner ($self, $id, %limit) {
    return $self->_stop_at_end($id)->then(sub (@) { $self->SUPER::follow_winner($id, %limit) });
}

async sub _reopen_old ($self, $unsealed) {
    my ($record, $old) = ($self->record, $self->old);
    $self->{old_as_replica}->abandoned(1) if $self->{old_as_replica};
    await failure_of($old->release_write_lock);
    await failure_of($self->{retiring})        if $self->{retiring};
    await failure_of($old->release_write_lock) if $old->is_busy;
    if ($record->{position} && $self->wants_ackers) {
        my $channel = $record->{channels}{ $record->{winner} };
        if (!$record->{old_channel} && grep { $_->{name} eq $channel->{name} } (await $old->channels)->@*) {
            await $old->stop_replication($channel);
            await $old->forget_source($channel);
        }
        await $old->set_semisync($record->{semisyncs}{ $record->{primary} });
    }
    await $old->unseal($record->{newest_session}) if !$record->{was_sealed} && (await $old->progress)->{sealed};
    $unsealed->done;
    await $old->allow_writes     if $record->{was_open};
    await $old->set_scheduler(1) if $self->moves_events;
    await $old->start_replication($record->{old_channel})
        if $record->{old_channel} && $record->{old_channel}{applier} eq 'running';
    $record->{blocked_for} = 0 + sprintf '%.4f', now - $self->{blocked_at} if $self->{blocked_at};
    return await $self->cluster->routes->publish($self->change(from => $self->winner->config, to => $old->config));
}

async sub _restore_replicas ($self, $unsealed) {
    my $record = $self->record;
    await failure_of($self->winner->set_semisync($record->{semisyncs}{ $record->{winner} }))
        if $record->{position} && $self->wants_ackers;
    return await $self->put_replicas_back(
        source_alive => $self->old->is_connected,
        position     => $record->{end},
        after        => $unsealed
    );
}

sub _in_time ($self, $work, $what) {
    return $self->bounded(max(0.001, $self->{deadline} - now), $work, $what)->else(
        sub ($error, @) {
            Future->fail(
                error_kind($error) eq 'timeout'
                ? Regent::Util::Error->new(timeout => "$what within switch_timeout")
                : $error
            );
        }
    );
}

async sub _blockers ($self) {
    return blockers(await($self->old->activity), $self->record->{blocker_age} // BLOCKER_AGE);
}

# The candidate is close enough if it applies, in a fraction of switch_timeout, all that the primary has now.
async sub _obstacles ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my @blockers = $self->cluster->policy->{lenient} ? () : await $self->_blockers;
    if (my @known = grep { $_->{id} && $record->{kill_blockers} } @blockers) {
        $self->log->warning('ending ' . blocker_text($_)) for @known;
        await $old->kill_threads(CONNECTION => map { $_->{id} } @known);
    }
    return map { blocker_text($_) } @blockers if @blockers;

    my $goal    = (await $old->progress)->{binlog};
    my $replica = $self->replica($record->{winner});
    my $channel;
    my $is_level = async sub {
        $channel = await $replica->channel;
        return reaches($channel->{executed}, $goal)
            || reaches($channel->{received}, $goal) && await $replica->server->applier_is_idle($channel);
    };
    return
        if await $self->bounded(30, poll($old->config->{switch_timeout} / 4, $is_level),
        "$record->{winner} did not answer");
    return
          "lag: $record->{winner} has applied up to "
        . position_text($channel->{executed}) . ' of '
        . position_text($goal);
}

async sub _level ($self, $replica, %limit) {
    my $end = $self->record->{end};
    await poll(60, async sub { $limit{check}->(); reaches((await $replica->channel)->{received}, $end) });
    return await $replica->drain({ whole => $end }, %limit);
}

# A binlog may rotate with no transaction written, so a moved position is looked into.
async sub _confirm_end ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $position = (await $old->progress)->{binlog};
    return if !compare_positions($position, $record->{end});
    my $later = await $old->transactions_after($record->{end});
    fail(diverged => "a privileged account wrote to $record->{primary} after the block, at $later->[0]") if @$later;
    $record->{end} = $position if !$record->{position};
    return;
}

# Without GTIDs, a replica must stop receiving before the old primary's binlog grows again as a replica's.
sub _stop_at_end ($self, $id) {
    my ($record, $replica) = ($self->record, $self->replica($id));
    return Future->done if $replica->saved->{by_gtid} && $record->{winner_logs_updates};
    my $stop = async sub {
        my $channel;
        my $has_all = async sub {
            $channel = await $replica->channel;
                   $self->{undoing}
                || $channel->{source_id} != $record->{source_id}
                || $channel->{receiver} eq 'stopped'
                || reaches($channel->{received}, $record->{end});
        };
        await poll($replica->server->config->{repoint_timeout} / 2, $has_all);
        return if $channel->{source_id} != $record->{source_id} || $self->{undoing};
        await $replica->freeze($channel);
        return $replica->expect($record->{end}) if !compare_positions($channel->{received}, $record->{end});
        my @errors = await settle_all(map { $self->cluster->node($_)->start } $record->{primary}, $id);
        return $record->{host}{binlog} = !$errors[0];
    };
    return ($self->{stops}{$id} //= background($stop->()))->without_cancel;
}

sub _retire ($self) { return ($self->{retiring} //= background($self->_make_old_a_replica))->without_cancel }

async sub _make_old_a_replica ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $model = $record->{channels}{ $record->{winner} };

    my $replica = Regent::Operation::Part::Replica->new(
        cluster => $self->cluster,
        id      => $old->id,
        saved   => $record->{old_channel} // Regent::Operation::Part::Replica::modelled_on($model)
    );
    my $is_attached = grep { points_at($_, $self->winner->config) } (await $old->channels)->@*;
    $self->{old_as_replica} = $replica;

    # Sessions that wait for the write lock would write as soon as it is released.
    my $lenient = $self->cluster->policy->{lenient};
    await $old->end_clients(only_waiting => $lenient);
    await $old->release_write_lock;
    await $self->_confirm_end;
    return if $record->{detach_old};

    await $old->set_semisync({ enabled => 0 }) if !$lenient;
    await settle_all(map { $self->_stop_at_end($_) } $self->other_replicas);
    await $old->let_applier_write;
    fail(cancelled => 'the switch is being undone') if $self->{undoing};
    return await $replica->start                    if $is_attached || $self->_is_ring;
    await $old->become_acker if !$lenient && $record->{semisyncs}{ $record->{winner} }{acknowledges};
    await $old->adopt_own_gtids;
    return await $replica->attach(
        $self->winner->config,
        by_gtid  => $model->{by_gtid},
        position => $record->{position},
        password => $self->{password}
    );
}

1;
