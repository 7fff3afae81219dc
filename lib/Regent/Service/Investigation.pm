package Regent::Service::Investigation;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Looks at a primary that has missed a ping, again and again, until it answers or has been replaced.

use List::Util qw(max min);
use Regent::Act::Witness;
use Regent::Observe::Examination;
use Regent::Util::Async qw(failure_of now);

# `pulse` is the statement that has failed, or is late; `since` is when its answer was due.
use Class::Tiny qw(watcher id pulse since), {
    examination => sub ($self) {
        Regent::Observe::Examination->new(
            cluster     => $self->cluster,
            id          => $self->id,
            witness     => Regent::Act::Witness->new(cluster => $self->cluster),
            was_cut     => $self->pulse->is_ready,
            quiet_since => $self->since
        );
    }
};

sub cluster  ($self) { return $self->watcher->cluster }
sub _silence ($self) { return $self->examination->silence }

async sub run ($self) {
    my ($watcher, $silence) = ($self->watcher, $self->_silence);
    $self->{was_down} = $self->pulse->is_ready;
    $self->pulse->on_done(sub (@) { $silence->end });
    $watcher->doubt($watcher->doubt // { name => 'suspect', reason => 'it missed a ping' });
    await $self->_look_until_settled;
    return if $self->{was_down} || !$watcher->is_watching($self->id);
    return $self->cluster->learning->note_silence($silence->lengths);
}

sub _is_settled ($self) { return $self->pulse->is_done || !$self->watcher->is_watching($self->id) }

async sub _look_until_settled ($self) {
    my ($watcher, $examination) = ($self->watcher, $self->examination);
    until ($self->_is_settled) {
        my $generation = $watcher->manager->generation;
        my $diagnosis  = await $examination->look($self->_look_seconds);
        next if $generation != $watcher->manager->generation || $self->_is_settled;
        if ($diagnosis->{answers}) {
            $self->_silence->end;
            return await $watcher->rest(min $watcher->setting('ping_interval'), 0.1);
        }

        $self->{was_down} ||= $diagnosis->{fail_over} || $examination->was_cut;
        $watcher->note_diagnosis($self->id, $diagnosis);
        await $self->_store_alarm if !$diagnosis->{fail_over};
        return                    if $diagnosis->{fail_over} && await $watcher->fail_over($examination, $diagnosis);
        await $watcher->rest($self->_rest_seconds($diagnosis));
    }
    return;
}

sub _time_left ($self) { return $self->examination->quiet_since + $self->watcher->setting('failure_timeout') - now }

sub _is_urgent ($self) { return $self->_silence->is_urgent($self->watcher->setting('host_timeout')) }

# The last look ends when the timeout does.
sub _look_seconds ($self) {
    return $self->_silence->urgent_look($self->watcher->setting('host_timeout')) if $self->_is_urgent;
    my $left = $self->_time_left;
    return $left > 0 && $left < 1.2 ? max(0.2, $left) : 1;
}

# A failover that is refused, or a diagnosis that outlasts the timeout, is gone over less and less often.
sub _rest_seconds ($self, $diagnosis) {
    my $left = $self->_time_left;
    return min $self->watcher->setting('ping_interval'), 0.01 + (now - $self->since) / 5
        if $diagnosis->{fail_over} || $left < 0;
    return $self->_is_urgent ? 0.005 : min 0.05, $left;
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

1;
