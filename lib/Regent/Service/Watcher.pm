package Regent::Service::Watcher;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Watches one cluster's primary, and fails over when it is dead. The slower round of reading every server and
# mending things is Regent::Service::Upkeep, which runs beside it and never delays it.

use List::Util qw(max min);
use Regent::Act::Witness;
use Regent::Observe::Examination;
use Regent::Operation::Failover;
use Regent::Operation::Manager;
use Regent::Service::Desk;
use Regent::Service::Upkeep;
use Regent::Util::Async qw(background delay failure_of now settle_all value_within);
use Regent::Util::Error qw(error_kind error_text);

# `primary` is the id that is being watched; `doubt` is its diagnosis, while it is not plainly well.
use Class::Tiny qw(cluster election primary doubt stopping has_memory),
    {
    state   => 'starting',
    manager => sub ($self) { Regent::Operation::Manager->new(cluster => $self->cluster) },
    desk    => sub ($self) { Regent::Service::Desk->new(watcher => $self) },
    upkeep  => sub ($self) { Regent::Service::Upkeep->new(watcher => $self) },
    };

# The silence of a primary counts from when its answer was due, so the pulse is short.
use constant { PULSE_SECONDS => 0.2, LATE_SECONDS => 0.25, RETRY_SECONDS => 10 };

sub setting ($self, $name) { return $self->cluster->config->get($name) }

# Resolves to an exit code.
async sub run ($self) {
    my $cluster = $self->cluster;
    await $cluster->memory->load if !$self->has_memory;
    $cluster->watch->inherit($cluster->memory->data->{alarm}, $cluster->memory->data->{primary} // '');
    $self->manager->before_switch(sub { $self->upkeep->guard->disarm });
    $self->manager->after_switch(sub ($record) {
        $self->_follow_winner($record);
    });
    await value_within(1, $cluster->start_nodes);
    my $upkeep = background($self->_repeat(sub {
        $self->upkeep->round->then(sub { $self->_rest($self->setting('ping_interval')) });
    }));
    await $self->_repeat(sub { $self->_watch });
    await $self->manager->when_idle;
    await value_within(5, $upkeep);
    await settle_all($self->manager->when_reported, $self->upkeep->finish);
    return $self->{exit} // 0;
}

# A failover in progress is finished first; anything else is undone.
sub stop ($self, $exit = undef) {
    $self->{exit} //= $exit;
    $self->stopping(1);
    $self->manager->roll->cancel('the monitor is stopping') if $self->manager->roll;
    my $operation = $self->manager->operation;
    $operation->cancel('the monitor is stopping') if $operation && $operation->kind ne 'failover';
    return $self->wake;
}

sub wake ($self) {
    $_->is_ready or $_->done for (delete $self->{sleepers} // [])->@*;
    return;
}

sub note_outcome ($self, $record) {
    $self->_follow_winner($record);
    $self->cluster->policy->{on_outcome}->($self, $record) if $self->cluster->policy->{on_outcome};
    return $self->wake;
}

sub _follow_winner ($self, $record) {
    return if !$record->{opened} && !$record->{winner_lost};
    $self->primary($record->{winner});
    $self->doubt(undef);
    $self->cluster->alert($_ => undef) for qw(diagnosis ping), $record->{opened} ? 'refusal' : ();
    return $self->wake;
}

# Resolves to true if the primary has been replaced.
async sub fail_over ($self, $examination, $diagnosis) {
    my ($cluster, $id) = ($self->cluster, $examination->id);
    return 0 if now < ($self->{retry_at} // 0) || $self->manager->has_journal && !$cluster->policy->{observe};
    my $generation = $self->manager->generation;
    my $operation =
        await Regent::Operation::Failover->for_diagnosis($examination, $diagnosis,
        ($cluster->policy->{request} // {})->%*);
    return $self->_say_what_would_happen($operation, $diagnosis) if $cluster->policy->{observe};

    if (!$diagnosis->{answers} && $cluster->server($id)->config->{secondary_check_script}) {
        my $veto = await $cluster->routes->may_fail_over($cluster->server($id)->config)
            ->else(sub { Future->done(error_text($_[0])) });
        $cluster->alert(refusal => $veto ? "no failover of $id: secondary_check_script objects ($veto)" : undef);
        return 0 if $veto;
        $operation->snapshot(await $cluster->snapshot(quick => 1, skip => $id));
    }
    return 0 if $generation != $self->manager->generation || $self->stopping;
    return 0 if $cluster->policy->{before_failover} && !$cluster->policy->{before_failover}->($self, $operation);

    $self->upkeep->sentinel->watch_during($operation);
    my $record  = await $self->manager->perform($operation);
    my $is_lost = $record->{winner_lost};
    my $trouble = $is_lost ? "$record->{winner} failed before it could be opened" : $record->{error};
    $cluster->alert(refusal => $record->{opened} ? undef : "no failover of $id: $trouble");
    $self->{retry_at} = now + RETRY_SECONDS if $record->{winner} && !$record->{opened} && !$is_lost;
    $self->note_outcome($record);
    return !!$record->{opened};
}

sub replace_live_primary ($self, $snapshot, $primary, $diagnosis) {
    my $examination = Regent::Observe::Examination->new(cluster => $self->cluster, id => $primary->{id});
    return $self->fail_over($examination, { %$diagnosis, snapshot => $snapshot, answers => 1 });
}

sub _say_what_would_happen ($self, $operation, $diagnosis) {
    my $plan = $operation->plan($diagnosis->{snapshot});
    my $what =
        $plan->{refusals}->@* ? 'refuse: ' . $plan->{refusals}[0]{text} : "promote $plan->{winner} ($plan->{reason})";
    $self->cluster->alert(refusal => "observing only; a failover of $plan->{primary} would $what", 'warning');
    return 0;
}

# An unexpected error in one round must not end the watch.
async sub _repeat ($self, $round) {
    until ($self->stopping) {
        my $error = await failure_of(Future->call($round));
        $self->cluster->alert(internal => 'unexpected: ' . error_text($error)) if $error;
        await $self->_rest(1)                                                  if $error;
    }
    return;
}

sub _rest ($self, $seconds) {
    return Future->done if $self->stopping;
    my $rest = delay($seconds);
    my $nap  = $rest->new;
    $self->{sleepers} = [(grep { !$_->is_ready } ($self->{sleepers} // [])->@*), $nap];
    return Future->wait_any($rest, $nap);
}

sub _is_watching ($self, $id) {
    return
           !$self->stopping
        && ($self->primary // '') eq $id
        && $self->state eq 'watching'
        && !$self->manager->is_moving_primary;
}

async sub _watch ($self) {
    my $id = $self->primary // '';
    return await $self->manager->when_idle if $self->manager->is_moving_primary;
    return await $self->_rest(1)           if !$id || !$self->_is_watching($id);

    my ($pulse, $error) = await $self->_take_pulse($self->cluster->server($id));
    return if !$self->_is_watching($id);
    if (!$error) {
        $self->_diagnosed($id, undef) if $self->doubt && $self->doubt->{name} ne 'stalled';
        return;
    }
    if (error_kind($error) eq 'sql') {
        $self->_diagnosed($id, { name => 'alive', reason => 'it answers with an error: ' . error_text($error) });
        return await $self->_rest($self->setting('ping_interval'));
    }
    return await $self->_investigate($id, $pulse);
}

# Goes on while all is well. Resolves to the pulse, which is still pending if it is late, and to what was wrong.
async sub _take_pulse ($self, $server) {
    my $id      = $server->id;
    my $seconds = min PULSE_SECONDS, $self->setting('ping_interval'), ($self->setting('host_timeout') // 'inf') / 10;
    my $timer   = delay($seconds + LATE_SECONDS);
    my $late    = $timer->new;
    $timer->on_done($late);
    my $go_on = sub () {
        return 0 if $late->is_ready || $self->doubt || !$self->_is_watching($id);
        $timer->cancel;
        return $timer = delay($seconds + LATE_SECONDS)->on_done($late);
    };
    my $pulse = background($server->pulse($seconds, $go_on));
    await Future->wait_any(failure_of($pulse->without_cancel), $late->without_cancel);
    $timer->cancel;
    return ($pulse, $pulse->is_ready ? scalar $pulse->failure : Regent::Util::Error->new(timeout => 'no answer'));
}

async sub _investigate ($self, $id, $pulse) {
    my $examination = Regent::Observe::Examination->new(
        cluster     => $self->cluster,
        id          => $id,
        witness     => Regent::Act::Witness->new(cluster => $self->cluster),
        was_cut     => $pulse->is_ready,
        quiet_since => now - ($pulse->is_ready ? 0 : LATE_SECONDS)
    );
    my ($silence, $was_cut) = ($examination->silence, $pulse->is_ready);
    $pulse->on_done(sub (@) { $silence->ended_at(now) });
    my $has_ended_well = await $self->_look_until_settled($examination, $pulse);
    return $has_ended_well && !$was_cut && $self->cluster->learning->note_silence($silence->lengths);
}

# Resolves to true if the primary answers again.
async sub _look_until_settled ($self, $examination, $pulse) {
    my ($id, $silence, $host_timeout) = ($examination->id, $examination->silence, $self->setting('host_timeout'));
    my ($started, $timeout, $interval) = (now, $self->setting('failure_timeout'), $self->setting('ping_interval'));
    $self->doubt($self->doubt // { name => 'suspect', reason => 'it missed a ping' });
    while ($self->_is_watching($id) && !$pulse->is_done) {
        my $left       = $examination->quiet_since + $timeout - now;
        my $generation = $self->manager->generation;
        my $seconds    = $left > 0 && $left < 1.2 ? max(0.2, $left) : 1;
        my $diagnosis =
            await $examination->look(
            $silence->is_urgent($host_timeout) ? $silence->urgent_look($host_timeout) : $seconds);
        next if $generation != $self->manager->generation || $pulse->is_done || !$self->_is_watching($id);
        if ($diagnosis->{answers}) {
            $silence->ended_at($silence->ended_at // now);
            await $self->_rest(min $interval, 0.1);
            return 1;
        }

        $self->_diagnosed($id, $diagnosis);
        await $self->_store_alarm if !$diagnosis->{fail_over};
        return 0                  if $diagnosis->{fail_over} && await $self->fail_over($examination, $diagnosis);
        if (!$diagnosis->{fail_over} && $silence->is_urgent($host_timeout)) { await $self->_rest(0.005); next }
        $left = $examination->quiet_since + $timeout - now;
        await $self->_rest($diagnosis->{fail_over}
                || $left < 0 ? min($interval, 0.01 + (now - $started) / 5) : min 0.05, $left);
    }
    return $self->_is_watching($id);
}

# So that a manager which is restarted in mid-diagnosis still knows what it had seen.
sub _store_alarm ($self) {
    my ($cluster, $memory) = ($self->cluster, $self->cluster->memory);
    my $evidence = $cluster->watch->evidence;
    return Future->done
        if $cluster->policy->{observe}
        || $memory->data->{alarm} && !$memory->data->{alarm}{until} == !$evidence->{until};
    $memory->set(alarm => $evidence);
    return failure_of($memory->save);
}

sub _diagnosed ($self, $id, $diagnosis) {
    my $was_told = delete $self->{told};
    $self->doubt($diagnosis && { $diagnosis->%{qw(name reason)} });
    $self->{told} = !!$diagnosis;
    if (!$diagnosis) {
        $self->cluster->alert($_ => undef) for qw(diagnosis refusal);
        $self->cluster->log->info("$id answers again") if $was_told;
        return $self->wake;
    }
    my $text = "$id: $diagnosis->{name}: $diagnosis->{reason}" . ($diagnosis->{name} eq 'alive' ? '; no failover' : '');
    return $self->cluster->log->is_news(diagnosis => $text) && $self->cluster->log->warning($text)
        if $diagnosis->{name} eq 'suspect' || $diagnosis->{fail_over};
    return $self->cluster->alert(diagnosis => $text, $diagnosis->{name} eq 'alive' ? 'warning' : 'error');
}

1;
