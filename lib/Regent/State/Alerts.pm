package Regent::State::Alerts;

use v5.26;
use warnings;
use experimental 'signatures';

# The problems that a person should know of. Each is sent when it begins and when it ends, and hardly ever in between,
# however often it is reported here. What has been sent is in the memory, so that the next manager can clear it.

use List::Util 'min';
use Regent::Config::Alerts 'alert_kind';
use Regent::Util::Async qw(background delay now settle_all wall_time);
use Regent::Util::Printable 'printable';

# `name` is the cluster's. `deliver` takes a message, as Regent::Route describes it, and gives a Future.
use Class::Tiny qw(name memory log deliver), { open => sub { {} }, relapses => sub { {} }, sending => sub { {} } };

# The all-clear of a problem that keeps coming back is held for longer each time.
use constant { FIRST_HOLD => 10, LONGEST_HOLD => 600, RELAPSE_SECONDS => 900, MOST_UPDATES => 2 };

my %RANK = (info => 0, warning => 1, error => 2);

sub raise ($self, $topic, $text, $severity = undef) {
    my $kind = alert_kind($topic);
    $severity //= $kind->{severity};
    $self->log->$severity($text) if $self->log->is_news($topic, $text);

    my $is_new = !$self->open->{$topic};
    $self->_forget_old_relapses if $is_new;
    my $alert = $self->open->{$topic} //= { topic => $topic, since => wall_time };
    @$alert{qw(text severity is_over)} = ($text, $severity, 0);
    $self->_later($alert, $kind->{after}, sub { $self->_send($alert) }) if $is_new;
    return                                                              if !$alert->{sent};
    _cancel_timer($alert);
    return _is_worth_repeating($alert) && $self->_send($alert);
}

sub clear ($self, $topic) {
    $self->log->is_news($topic, undef);
    my $alert = $self->open->{$topic} // return;
    return if $alert->{is_over};
    $alert->{is_over} = 1;
    return $self->_later($alert, $alert->{sent} && $self->_hold($topic), sub { $self->_close($alert) });
}

# Makes these the only open alerts of their kind.
sub set_all ($self, $kind, %texts) {
    $self->clear($_) for grep { /\A\Q$kind\E / && !$texts{$_} } sort keys $self->open->%*;
    $self->raise($_, $texts{$_}) for sort keys %texts;
    return;
}

sub clear_about ($self, $id) {
    $self->clear($_) for grep { / \Q$id\E\z/ && !/\A(?:drained|demote) / } sort keys $self->open->%*;
    return;
}

sub clear_ended ($self, $is_whole) {
    for my $topic (sort keys $self->open->%*) {
        my $end = alert_kind($topic)->{ends} // next;
        $self->clear($topic) if $end eq 'whole' ? $is_whole : wall_time > $self->open->{$topic}{since} + $end;
    }
    return;
}

sub text_of ($self, $topic) {
    my $alert = $self->open->{$topic} // return;
    return $alert->{is_over} ? undef : $alert->{text};
}

sub firing ($self) {
    my @alerts = grep { $_->{sent} && !$_->{is_over} } $self->open->@{ sort keys $self->open->%* };
    return map { $self->message($_, 'firing') } @alerts;
}

# For a manager that takes charge. A later release may have stored kinds that this one does not know.
sub adopt ($self) {
    my $stored = $self->memory->data->{alerts};
    my @known  = grep {
        eval { alert_kind($_) }
    } keys %$stored;
    $self->open->{$_} //= { $stored->{$_}->%*, topic => $_, sent => $stored->{$_}, updates => 0 } for @known;
    return;
}

# For a manager that stops: the next one clears what is open.
sub stop ($self) {
    _cancel_timer($_) for values $self->open->%*;
    return $self->open({});
}

sub when_sent ($self) {
    return settle_all(map { $_->without_cancel } values $self->sending->%*);
}

sub message ($self, $alert, $state) {
    my ($kind, $cause) = (alert_kind($alert->{topic}), printable($alert->{text}));
    my ($named) = $cause =~ /'(regent [^']+)'/;
    my $advice = $named ? $cause : "$cause. See '$kind->{next}'";
    return {
        cluster  => $self->name,
        event    => $kind->{name},
        key      => printable(join '/', $self->name, split ' ', $alert->{topic}),
        state    => $state,
        severity => $state eq 'firing' ? $alert->{severity} : 'info',
        since    => int $alert->{since},
        cause    => $cause,
        next     => $state eq 'firing' ? $named // $kind->{next} : undef,
        message  => $state eq 'firing'
        ? "$advice (runbook: $kind->{name})"
        : 'cleared: ' . $cause =~ s/[.;] [^.;]*'regent .*//r,
    };
}

sub _is_worth_repeating ($alert) {
    my $sent = $alert->{sent};
    return 1 if $RANK{ $alert->{severity} } > $RANK{ $sent->{severity} };
    return 0 if $alert->{text} =~ tr/0-9//dr eq $sent->{text} =~ tr/0-9//dr;
    return $alert->{severity} eq 'error' && $alert->{updates}++ < MOST_UPDATES;
}

sub _hold ($self, $topic) {
    my $last = $self->relapses->{$topic};
    return 0 if !$last;
    return min LONGEST_HOLD, FIRST_HOLD * 2**($last->{count} - 1);
}

sub _forget_old_relapses ($self) {
    my $relapses = $self->relapses;
    return
        delete @$relapses{ grep { !$self->open->{$_} && now > $relapses->{$_}{at} + RELAPSE_SECONDS } keys %$relapses };
}

sub _send ($self, $alert) {
    $alert->{sent} = { $alert->%{qw(text severity since)} };
    $self->memory->mark(alerts => $alert->{topic}, $alert->{sent});
    return $self->_deliver($alert, 'firing');
}

sub _close ($self, $alert) {
    my ($topic, $relapses) = ($alert->{topic}, $self->relapses);
    delete $self->open->{$topic};
    return if !$alert->{sent};
    $relapses->{$topic} = { at => now, count => 1 + ($relapses->{$topic}{count} // 0) };
    $self->memory->mark(alerts => $topic, undef);
    return $self->_deliver({ %$alert, $alert->{sent}->%* }, 'resolved');
}

# An all-clear must not overtake its alert.
sub _deliver ($self, $alert, $state) {
    my ($sending, $message) = ($self->sending, $self->message($alert, $state));
    delete @$sending{ grep { $sending->{$_}->is_ready } keys %$sending };
    my $earlier = $sending->{ $alert->{topic} } // Future->done;
    return $sending->{ $alert->{topic} } = background($earlier->followed_by(sub (@) { $self->deliver->($message) }));
}

sub _later ($self, $alert, $seconds, $action) {
    _cancel_timer($alert);
    return $action->() if !$seconds;
    return $alert->{timer} = delay($seconds)->on_done(sub (@) { $action->() });
}

sub _cancel_timer ($alert) { return (delete $alert->{timer} // return)->cancel }

1;
