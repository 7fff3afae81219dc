package Regent::Service::Desk;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Answers what commands and the web ask of a watcher.

use Regent::Decide::Status qw(roles_during roles_in status_of);
use Regent::Util::Error 'fail';
use Regent::Util::Json 'boolean';

use Class::Tiny 'watcher';

async sub handle ($self, $request) {
    my $watcher = $self->watcher;
    return await $self->status(%$request)                                         if $request->{action} eq 'status';
    return await $self->roles                                                     if $request->{action} eq 'roles';
    return { operations => [await $watcher->cluster->history($request->{most})] } if $request->{action} eq 'history';
    fail(refused => 'this monitor is standing by; ask the one in charge'
            . ($watcher->election ? ', ' . ($watcher->election->leader // 'once there is one') : ''))
        if $watcher->state eq 'standby' && !$request->{dry_run};
    fail(refused => 'the monitor is stopping') if $watcher->stopping;
    my $result = await $watcher->manager->handle($request);
    return $result                        if $request->{dry_run};
    await $watcher->upkeep->guard->disarm if $request->{action} eq 'pause';
    $watcher->note_outcome($result);
    return $result;
}

# With `recent`, the last round's snapshot serves, so that dashboards put no load on the servers.
async sub status ($self, %request) {
    my $watcher = $self->watcher;
    my $snapshot =
          $request{recent}
        ? $watcher->upkeep->recent_snapshot // await $watcher->upkeep->fresh_snapshot
        : await $watcher->cluster->snapshot;
    my $status    = status_of($snapshot);
    my $operation = $watcher->manager->operation;
    my $state     = $watcher->manager->is_moving_primary ? $operation->kind : $watcher->state;
    my $is_well =
           $state eq 'watching'
        && !$watcher->doubt
        && $status->{primary_healthy}
        && $status->{primary} eq ($watcher->primary // '');
    return {
        %$status,
        cluster => $watcher->cluster->name,
        ok      => boolean($is_well && !$status->{blockers}->@*),
        monitor => {
            state     => $state,
            pid       => $$,
            diagnosis => $watcher->doubt,
            guard     => boolean($snapshot->{memory}{guard}),
            step      => $operation         && $operation->record->{step},
            leader    => $watcher->election && $watcher->election->leader
        },
    };
}

async sub roles ($self) {
    my $watcher   = $self->watcher;
    my $operation = $watcher->manager->is_moving_primary && $watcher->manager->operation->record;
    my $config    = $watcher->cluster->config;
    return { servers => [roles_during($operation, $config->servers->@*)] } if $operation;
    return { servers => [roles_in($watcher->upkeep->recent_snapshot // await $watcher->upkeep->fresh_snapshot)] };
}

1;
