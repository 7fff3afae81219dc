package Regent::Operation::Switch;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Moves a live primary.

use parent 'Regent::Operation';

use Scalar::Util 'weaken';

use List::Util qw(max min);
use Regent::Act::Fence;
use Regent::Decide::Containment qw(containment contains);
use Regent::Decide::Switch 'plan_switch';
use Regent::Decide::Topology qw(find_primary is_receiving is_up no_primary_text row_of);
use Regent::Observe::Account 'replication_password';
use Regent::Operation::Part::Ackers;
use Regent::Operation::Part::Promotion;
use Regent::Operation::Part::Readiness;
use Regent::Operation::Part::Reinstatement;
use Regent::Operation::Part::Replicas;
use Regent::Operation::Part::Rescue;
use Regent::Operation::Part::Retirement;
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Async    qw(background failure_of now poll value_within);
use Regent::Util::Error    qw(error_kind error_text fail);
use Regent::Util::Printable 'counted';

# `password` is the replication account's, for the old primary.
use Class::Tiny qw(snapshot password), {
    readiness  => sub ($self) { Regent::Operation::Part::Readiness->new(operation => $self) },
    promotion  => sub ($self) { Regent::Operation::Part::Promotion->new(operation => $self) },
    ackers     => sub ($self) { Regent::Operation::Part::Ackers->new(operation => $self) },
    retirement => sub ($self) { Regent::Operation::Part::Retirement->new(operation => $self) },
    rescue => sub ($self) { Regent::Operation::Part::Rescue->new(cluster => $self->cluster, record => $self->record) },
    replicas => sub ($self) {
        weaken(my $retirement = $self->retirement);
        Regent::Operation::Part::Replicas->new(
            operation   => $self,
            before_move => sub ($id) { $retirement->stop_at_end($id) }
        );
    },
};

# The gate is given a look that will still be fresh when writes are blocked.
use constant LOOK_SECONDS => 0.2;

sub kind  ($self) { return 'switch' }
sub steps ($self) { return qw(lock prepare hold withdraw block catch_up promote open retire repoint events proxies) }

sub old    ($self) { return $self->server($self->record->{primary}) }
sub winner ($self) { return $self->server($self->record->{winner}) }

# Also for --dry-run: it only reads.
async sub plan ($self) {
    my $record   = $self->record;
    my $snapshot = $self->snapshot(await $self->cluster->snapshot(patience => 3));
    my ($primary, $why) = find_primary($snapshot);
    fail(refused => no_primary_text($why)) if !$primary;
    $record->{primary} //= $primary->{id};
    fail(refused => "the primary is now $primary->{id}, not $record->{primary}. Run 'regent switch' again")
        if $record->{primary} ne $primary->{id};

    my $plan = plan_switch(
        $snapshot, $primary,
        $record->%{qw(to detach_old)},
        refuses_errant => $self->policy->{refuses_errant}
    );
    $plan->{blockers} = [is_up($primary) ? await $self->readiness->sessions_in_the_way : ()];
    if ($plan->{winner} && !$record->{detach_old} && !$primary->{channel}) {
        my $password = eval { await replication_password($self->cluster, $snapshot, $plan->{winner}) };
        push $plan->{refusals}->@*, { code => 'no_password', text => error_text($@) } if $@;
        $self->password($password);
    }
    return $plan;
}

async sub step_lock ($self) {
    my $record = $self->record;
    my $plan   = await $self->plan;
    $self->refuse_if($plan->{refusals});
    @$record{qw(winner reason passed_over replicas warnings)} = @$plan{qw(winner reason passed_over replicas warnings)};
    await $self->take_locks($self->snapshot, $record->{primary}, $plan->{replicas}->@*);

    my $snapshot = $self->snapshot;
    my $primary  = row_of($snapshot, $record->{primary});
    $primary->{events} = await $self->old->enabled_events->else_done(undef);
    $self->promotion->record_settings($snapshot, $primary);
    $self->promotion->record_absent($snapshot);
    $record->{was_open}    = $primary->{read_only} ? 0 : 1;
    $record->{was_sealed}  = $primary->{sealed};
    $record->{old_channel} = $primary->{channel};
    $record->{host}        = { directories => [$primary->{binlog_dir}], reachable => 1, binlog => 0 };
    $record->{writable_replicas} =
        { map { $_->{id} => 1 } grep { is_receiving($_) && !$_->{read_only} } $snapshot->{servers}->@* };
    $self->_show_replicas($snapshot);

    # Without a monitor, nothing else would know where the winner's binlog is if it dies.
    $self->cluster->learning->remember($_) for grep { is_up($_) && !$_->{remembered} } $snapshot->{servers}->@*;
    return "$record->{winner} is elected: $record->{reason}";
}

# Everything slow happens here, while writes still flow.
async sub step_prepare ($self) {
    await Future->needs_all(map { $self->cluster->node($_)->start } $self->record->@{qw(primary winner)})
        if $self->old->config->{vip};
    await $self->traffic->try_proxies;
    await $self->memory->save_if_due;
    await $self->readiness->await_readiness;
    await $self->old->prepare_write_lock(seal => $self->policy->{seals});
    await Regent::Act::Fence::close_strays($self->cluster, $self->snapshot, $self->record->{primary});
    await $self->gate->look(LOOK_SECONDS);
    return 'nothing holds the switch up';
}

async sub step_hold ($self) {
    return if !$self->traffic->proxies || !$self->old->config->{hold_timeout};
    $self->record->{held} = 1;
    await $self->_begin_closing;
    $self->{blocked_at} = now;
    return await $self->traffic->hold;
}

async sub _begin_closing ($self) {
    $self->enter('closing');
    $self->record->{newest_session} = await $self->old->newest_session;
    return await $self->save;
}

async sub step_withdraw ($self) {
    my $record = $self->record;
    await $self->_begin_closing if !$record->{held};
    return                      if !$self->old->config->{master_ip_online_change_script};
    $self->{blocked_at} //= now;
    await $self->gate->withdraw($self->promotion->change(abort => $self->abort));
    return "clients are told to leave $record->{primary}";
}

# Undoing takes a moment too, and belongs inside switch_timeout.
async sub step_block ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $timeout = $old->config->{switch_timeout};
    my @seal    = (seal => $self->policy->{seals});

    # In a ring, the old primary's binlog would grow again before its other replicas have left it. Its applier
    # is stopped first, since it would wait for the write lock.
    await $old->stop_replication($record->{old_channel}) if $record->{old_channel};
    $self->{blocked_at} //= now;
    $self->{deadline} = now + $timeout - min 0.25, $timeout / 5;
    await $self->_in_time($old->set_scheduler(0), "$record->{primary} did not answer")
        if $self->promotion->moves_scheduler;
    await $self->_in_time($old->forbid_writes(@seal),   'running writes did not finish');
    await $self->_in_time($old->hold_write_lock(@seal), 'running writes did not finish') if !$record->{skip_lock};
    $self->{glimpse} = value_within(1, $self->replicas->get($record->{winner})->glimpse);
    my $final = await $self->_in_time($old->progress, "$record->{primary} did not answer");
    $self->rescue->restart_at($final->{binlog});
    $self->{final_gtids} = $final->{gtids};
    return "$record->{primary} takes no writes; it ends at " . position_text($record->{end});
}

async sub step_catch_up ($self) {
    my ($winner, $end) = $self->record->@{qw(winner end)};
    my $reading = (await $self->_level($self->_stop_if_level)) && await $self->_read_both;
    if (!$reading || !reaches($reading->{channel}{executed}, $end)) {
        await $self->_level($self->_level_winner($end));
        $reading = await $self->_read_both;
    }
    await $self->_in_time($self->promotion->record_position($reading->{row}), "$winner did not answer");
    $self->_confirm_contained($reading->{channel}, $end);
    $self->{confirmed_at} = $reading->{at};
    return "$winner has applied everything";
}

async sub step_promote ($self) {
    my ($record, $old) = ($self->record, $self->old);
    my $text = 'replicas attach at ' . position_text($record->{position});
    $text .= await $self->_attach_ackers if $self->ackers->are_wanted;
    if ($old->config->{vip}) {

        # Clients must hear that their connections are gone while the address is still there.
        await $self->_in_time($old->end_clients, "$record->{primary} did not answer");
        await $self->_in_time($self->gate->remove_address($self->promotion->change), 'the address was not removed');
    }
    await $self->gate->clear_to_open($record->{winner});
    $self->check_cancelled;
    $self->enter('promoting');
    $record->{step} = 'open';
    await $self->save->on_fail(sub (@) { $self->enter('closing') });
    return $text;
}

async sub step_open ($self) {
    await $self->retirement->confirm_block if now - ($self->{confirmed_at} // 0) > Regent::Act::Gate::FRESH_SECONDS;
    my $text = await $self->promotion->open_winner;
    $self->end_outage;
    return $text;
}

async sub step_retire ($self) {
    my ($record, $retirement, $ackers) = ($self->record, $self->retirement, $self->ackers);
    my $error = await failure_of($retirement->retire);
    $self->note("$record->{primary} was not made a replica: " . error_text($error)) if $error;
    await $ackers->attach($ackers->PATIENCE, $retirement->retire, $ackers->start_moves)
        if $ackers->are_wanted && ($record->{late_acker} || $error) && !$record->{winner_lost};

    await($error || $record->{winner_lost} ? $self->promotion->drop_old_channel : $self->_settle_winners_channel);
    return                                   if $error;
    return "$record->{primary} is read-only" if $record->{detach_old} && !$retirement->is_ring;
    $record->{attached} = [$record->{primary}];
    return "$record->{primary} is a replica";
}

sub step_repoint ($self) { return $self->replicas->repoint }
sub step_events  ($self) { return $self->promotion->move_events }
sub step_proxies ($self) { return $self->traffic->finish }

async sub take_over ($self, $snapshot, $recovery) {
    my $record = $self->record;
    await $self->take_locks($snapshot, grep { $self->server($_)->is_locked } $record->{primary},
        $record->{replicas}->@*);
    $self->_show_replicas($snapshot);
    return if $recovery->{action} eq 'undo';

    # The old primary may have restarted, writable, and its write lock died with the manager.
    my $old = row_of($snapshot, $record->{primary});
    $self->note("$old->{id} cannot be reached; it was read-only when last seen") if !is_up($old);
    await $self->old->demote(seal => 1)                 if is_up($old) && (!$old->{read_only} || !$old->{channel});
    await $self->promotion->stop_old_channel($snapshot) if !$record->{old_channel};

    return $self->password(await replication_password($self->cluster, $snapshot, $record->{winner})->else_done(undef));
}

async sub recover ($self, $error) {
    die $error if $self->can_be_undone || $self->{current} !~ /\A(?:open|retire)\z/ || $self->record->{winner_lost};
    die $error if !await $self->promotion->is_winner_lost;
    return 'retire';
}

async sub undo ($self, $error) {
    if (!$self->can_be_undone) {
        await failure_of($self->old->release_write_lock);
        $self->promotion->adopt_winner;
        return 'failed';
    }
    await Regent::Operation::Part::Reinstatement->new(operation => $self)->reinstate;
    return $self->record->{notes}->@* ? 'failed' : 'undone';
}

sub end_outage ($self) {
    my $since = $self->{blocked_at} // return;
    return $self->record->{blocked_for} = 0 + sprintf '%.4f', now - $since;
}

async sub _settle_winners_channel ($self) {
    my ($old, $policy) = ($self->record->{primary}, $self->policy);
    my $winner = $self->replicas->get($self->record->{winner});
    return await $winner->start($old) if $self->retirement->is_ring && $policy->{keeps_ring};
    await $self->promotion->drop_old_channel;
    return if $policy->{stops_kept_channel} || !$self->winner->config->{skip_reset_slave};
    return await $self->gate->start_receiver($winner->id, await($winner->channel), $old, afresh => { drained => 1 });
}

sub _show_replicas ($self, $snapshot) {
    my @rows = map { row_of($snapshot, $_) } $self->record->{replicas}->@*;
    $self->replicas->get($_->{id})->row($_) for grep { is_up($_) } @rows;
    return;
}

# An undo waits for this work, as for any replica's move.
sub _level ($self, $work) {
    my $winner = $self->record->{winner};
    return $self->_in_time($self->replicas->moves->{$winner} = background($work), "$winner did not catch up");
}

async sub _stop_if_level ($self) {
    my $applied = await $self->{glimpse};
    return 0 if !$applied || !reaches($applied, $self->record->{end}) || $self->replicas->is_undoing;
    await $self->replicas->get($self->record->{winner})->stop_level;
    return 1;
}

# Both stand still by now.
async sub _read_both ($self) {
    my $began    = now;
    my @readings = (
        $self->replicas->get($self->record->{winner})->channel,
        $self->winner->observe_beside,
        $self->retirement->confirm_end
    );
    my ($channel, $row) = await $self->_in_time(Future->needs_all(@readings), 'the servers did not answer');
    return { at => $began, channel => $channel, row => $row };
}

async sub _level_winner ($self, $end) {
    my $winner  = $self->record->{winner};
    my $replica = $self->replicas->get($winner);
    my $check   = sub {
        $self->check_cancelled;
        fail(timeout => "$winner did not catch up within switch_timeout")
            if now > $self->{deadline} || $self->replicas->is_undoing;
    };
    await poll(60, async sub { $check->(); reaches((await $replica->channel)->{received}, $end) });
    return await $replica->drain({ whole => $end }, check => $check, patience => 60);
}

# A winner that stands past the end follows another history of the old primary's binlog. That may have rotated
# since $last_write.
sub _confirm_contained ($self, $channel, $last_write) {
    my $record = $self->record;
    my $old    = { $record->{last_seen}->%*, gtids => $self->{final_gtids} };
    my $has    = { $record->%{qw(flavor gtids)}, position => $channel->{executed}, complete => $channel->{by_gtid} };
    my $ends   = { $old->%{qw(flavor gtids)},    position => $last_write };
    my $lacks  = containment($has, $ends, $old)->{missing};
    fail(diverged => "$record->{winner} lacks $lacks") if $lacks;
    return contains({ position => $record->{end} }, { $has->%{'position'} })
        || fail(diverged =>
            "$record->{winner} is past the end of the binlog of $record->{primary}, which was reset or restored");
}

# Resolves to words for the timeline.
async sub _attach_ackers ($self) {
    my $record = $self->record;
    await $self->save;
    await $self->_in_time($self->winner->set_semisync($record->{wanted_semisync}), "$record->{winner} did not answer");
    my @moves     = $self->ackers->start_moves;
    my $needs_old = @moves < $record->{wanted_semisync}{acks} && !$record->{detach_old};

    # A MariaDB server stays locked until the address has moved, so the first commits wait for it a moment.
    $record->{late_acker} = $needs_old && $self->old->dialect->needs_lock_to_block;
    return '' if $record->{late_acker};
    push @moves, $self->retirement->retire if $needs_old;
    my $attached = await $self->ackers->attach(max(0, $self->{deadline} - now), @moves);
    return '; acknowledged by ' . counted($attached, 'replica');
}

async sub _in_time ($self, $work, $what) {
    my $bounded = $self->bounded(max(0.001, $self->{deadline} - now), $work, $what);
    my $error   = await failure_of($bounded);
    fail(timeout => "$what within switch_timeout") if $error && error_kind($error) eq 'timeout';
    return await $bounded;
}

1;
