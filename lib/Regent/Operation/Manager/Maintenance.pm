package Regent::Operation::Manager::Maintenance;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The requests that take more than one operation: to drain, to undrain and to add a server. Each resolves to the
# record of its last operation, or of the first that failed.

use Regent::Util::Async 'wall_time';
use Regent::Util::Error 'error_text';

use Class::Tiny qw(manager ticket);

sub _perform ($self, $kind, %record) {
    return $self->manager->perform($self->manager->create($kind => manual => 1, %record), $self->ticket);
}

sub _plan ($self, $kind, %record) { return $self->manager->create($kind => %record)->plan }

sub has_failed ($record) { return $record->{outcome} !~ /\A(?:done|attention)\z/ }

# Who takes something out of service, why, and for how long.
sub hold_of (%request) {
    return { %request{qw(by reason)}, since => wall_time, until => $request{seconds} && wall_time + $request{seconds} };
}

async sub drain ($self, %request) {
    my %drain = (%request{qw(server force)}, hold => hold_of(%request));
    my $plan  = await $self->_plan(drain => %drain, %request{'to'});
    return { plan => $plan } if $request{dry_run};
    if ($plan->{winner} && !$plan->{refusals}->@*) {
        my %switch = (primary => $request{server}, to => $plan->{winner}, %request{qw(kill_blockers wait)});
        my $switch = await $self->_perform(switch => %switch);
        return $switch if has_failed($switch);
    }
    return await $self->_perform(drain => %drain);
}

async sub undrain ($self, %request) {
    my %undrain = %request{qw(server force)};
    my $plan    = await $self->_plan(undrain => %undrain);
    return { plan => $plan } if $request{dry_run};
    if ($plan->{needs_rejoin}) {
        my $rejoin = await $self->_perform(rejoin => server => $request{server}, undrains => 1);
        return $rejoin if has_failed($rejoin);
    }
    return await $self->_perform(undrain => %undrain);
}

async sub add ($self, %request) {
    my $id  = $request{newcomer}{id};
    my $add = $self->manager->create(
        add    => manual => 1,
        server => $id,
        hold   => hold_of(%request, reason => 'it is being added')
    );
    $add->newcomer($request{newcomer});
    $add->reseeds($request{reseed});
    return { plan => await $add->plan } if $request{dry_run};
    my $record = await $self->manager->perform($add, $self->ticket);
    return $record if has_failed($record);

    my $error =
        await $self->_bring_in($id, $request{reseed})->else(sub ($error, @) { Future->done(error_text($error)) });
    return $record if !$error;
    my $note = "$id is a member, and stays drained: $error. 'regent undrain $id' tries again";
    return { %$record, outcome => 'attention', exit => 10, notes => [$note] };
}

# Resolves to what went wrong, if anything did.
async sub _bring_in ($self, $id, $reseeds) {
    my $reseed = $reseeds && await $self->_perform(reseed => server => $id);
    return $reseed && $reseed->{error} || (await $self->undrain(server => $id))->{error};
}

1;
