package Regent::Service::Watcher;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Watches one cluster's primary, and fails over when it is dead. The slower round of reading every server and
# mending things is Regent::Service::Upkeep, which runs beside it and never delays it.

use List::Util 'min';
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
use Regent::Service::Investigation;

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
        $self->upkeep->round->then(sub { $self->rest($self->setting('ping_interval')) });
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
    delete $self->{told};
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
        await $self->rest(1)                                                   if $error;
    }
    return;
}

sub rest ($self, $seconds) {
    return Future->done if $self->stopping;
    my $rest = delay($seconds);
    my $nap  = $rest->new;
    $self->{sleepers} = [(grep { !$_->is_ready } ($self->{sleepers} // [])->@*), $nap];
    return Future->wait_any($rest, $nap);
}

sub is_watching ($self, $id) {
    return
           !$self->stopping
        && ($self->primary // '') eq $id
        && $self->state eq 'watching'
        && !$self->manager->is_moving_primary;
}

async sub _watch ($self) {
    my $id = $self->primary // '';
    return await $self->manager->when_idle if $self->manager->is_moving_primary;
    return await $self->rest(1)            if !$id || !$self->is_watching($id);

    my ($pulse, $error) = await $self->_take_pulse($self->cluster->server($id));
    return if !$self->is_watching($id);
    if (!$error) {
        $self->note_diagnosis($id, undef) if $self->doubt && $self->doubt->{name} ne 'stalled';
        return;
    }
    if (error_kind($error) eq 'sql') {
        $self->note_diagnosis($id, { name => 'alive', reason => 'it answers with an error: ' . error_text($error) });
        return await $self->rest($self->setting('ping_interval'));
    }
    my %silence = (pulse => $pulse, since => now - ($pulse->is_ready ? 0 : LATE_SECONDS));
    return await Regent::Service::Investigation->new(watcher => $self, id => $id, %silence)->run;
}

# Goes on while all is well. Resolves to the pulse, which is still pending if it is late, and to what was wrong.
async sub _take_pulse ($self, $server) {
    my $id      = $server->id;
    my $seconds = min PULSE_SECONDS, $self->setting('ping_interval'), ($self->setting('host_timeout') // 'inf') / 10;
    my $timer   = delay($seconds + LATE_SECONDS);
    my $late    = $timer->new;
    $timer->on_done($late);
    my $go_on = sub () {
        return 0 if $late->is_ready || $self->doubt || !$self->is_watching($id);
        $timer->cancel;
        return $timer = delay($seconds + LATE_SECONDS)->on_done($late);
    };
    my $pulse = background($server->pulse($seconds, $go_on));
    await Future->wait_any(failure_of($pulse->without_cancel), $late->without_cancel);
    $timer->cancel;
    return ($pulse, $pulse->is_ready ? scalar $pulse->failure : Regent::Util::Error->new(timeout => 'no answer'));
}

sub note_diagnosis ($self, $id, $diagnosis) {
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
