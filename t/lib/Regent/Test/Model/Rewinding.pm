package Regent::Test::Model::Rewinding;

use v5.26;
use warnings;
use experimental 'signatures';

# Stands in for Regent::Server::Rewinding, and for the functions that read and invert row events. A row is its id.

use List::Util qw(any first);
use Regent::Position 'gtids';
use Regent::Test::Model::Host;

use Class::Tiny 'server';

my %OPPOSITE = (insert => 'delete', delete => 'insert');

sub read_tail ($world, $path) {
    my $extract = first { defined } map { $world->{files}{"$_$path"} } qw(first second);
    my $count   = $extract->{from};
    my $shown   = sub ($transaction) {
        return {
            $transaction->%{qw(time origin)},
            gtid    => $world->hosts->[0]->gtid_of($transaction) || undef,
            start   => Regent::Test::Model::Host::place($extract->{file}, $count++),
            changes => [map { _shown_change($_) } Regent::Test::Model::Host::changes_of($transaction)],
        };
    };
    return Future->done({ transactions => [map { $shown->($_) } $extract->{transactions}->@*] });
}

sub _shown_change ($change) {
    return { %$change, table => { schema => 'app', name => 'writes' }, count => 1, body => '', map => '' };
}

sub parsed     ($change)    { return { rows => [[$change]] } }
sub inverse_of ($change, $) { return { row  => $change->{row}, kind => $OPPOSITE{ $change->{kind} } } }

sub hang_up ($self) { return delete $self->{open} }

sub rehearse ($self, $) { return Future->done({ max_packet => 2**20 }) }

sub describe ($self, $) {
    return Future->done({ type => 'BASE TABLE', engine => 'InnoDB', columns => [], key => [], referred_by => 0 });
}

sub begin ($self, $) {
    return $self->server->changing(sub (@) { $self->{open} = [] });
}

sub apply ($self, $change) {
    return $self->server->reading(sub { push $self->{open}->@*, $change });
}

sub commit ($self) {
    return $self->server->changing(
        sub ($host, $) {
            my ($world, $changes) = ($host->{world}, delete $self->{open});
            my %is_taken = map { $_->{row} => 1 } grep { $_->{kind} eq 'delete' } @$changes;
            $world->violate('no acknowledged write lost', "a rewind that nobody ordered took one back on $host->{id}")
                if !$host->{may_be_rewound} && any { $is_taken{ $_->{id} } } $world->acknowledged->@*;
            $world->{rewinds}++;
            return $host->commit({ $host->new_transaction->%*, changes => $changes });
        }
    );
}

# Two statements, as on a real server.
sub reset_gtids ($self, $text) {
    my ($server, $host) = ($self->server, $self->server->host);
    my $flavor = { flavor => $host->{world}->flavor };
    my $wanted = gtids($flavor, $text);
    my $reset  = sub (@) { $host->{forgotten} = [$host->history] if $host->history; $host->reset_binlog };
    my $set    = sub (@) {
        $host->{purged}   = [grep { $wanted->contains(gtids($flavor, $host->gtid_of($_))) } $host->{forgotten}->@*];
        $host->{executed} = { map { $_->{gtid} => 1 } $host->{purged}->@* };
        return delete $host->{gtids};
    };
    return $server->changing($reset)->then(sub (@) { $server->changing($set) });
}

sub digests ($self, @) {
    return $self->server->reading(sub { +{ $self->server->host->{rows}->%* } });
}

1;
