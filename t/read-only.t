#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What MariaDB 12 does differently, with the answers that its manual describes. No test has such a server.

use Future;
use List::Util 'pairs';
use Test::More;
use MHA::DBHelper;
use Regent::Node::Guard;
use Regent::Server;
use Regent::Server::Dialect;

## no critic (ProhibitMultiplePackages, ProtectPrivateSubs, ProhibitUnusedPrivateSubroutines)

package Canned::Server {
    use parent -norequire, 'Regent::Server';
    sub dialect             ($self)       { return Regent::Server::Dialect->for_version($self->{version}) }
    sub rows                ($self, @)    { return Future->done($self->{rows}) }
    sub rows_that_may_stall ($self, @)    { return Future->done([]) }
    sub end_clients         ($self, @)    { return Future->done }
    sub change              ($self, $sql) { return Future->done(push $self->{sent}->@*, $sql) }
}

package Canned::Guard {
    use parent -norequire, 'Regent::Node::Guard';
    sub _run_sql   ($self, @) { return [{ closed => $self->{value} }] }
    sub _start_sql ($self, @) { die "closing\n" }
}

package Canned::Handle {
    sub selectrow_array ($self, @) { return $self->{value} }
}

sub server ($version, @rows) { return bless { version => "$version-MariaDB-log", rows => \@rows }, 'Canned::Server' }

for my $case (pairs 0 => 0, 1 => 1, OFF => 0, ON => 1, NO_LOCK => 1, NO_LOCK_NO_ADMIN => 1) {
    my ($value, $is_closed) = @$case;
    my $server = server('12.3.2', { read_only => $value, closed => $value, sealed => 0, gtids => '' });
    my $guard  = bless { value => $value }, 'Canned::Guard';
    my $helper = bless { dbh   => bless { value => $value }, 'Canned::Handle' }, 'MHA::DBHelper';
    my %read   = (
        snapshot => $server->progress->get->{read_only},
        fence    => $server->is_writable->get  ? 0 : 1,
        guard    => eval { $guard->_close; 1 } ? 1 : 0,
        hook     => $helper->is_read_only,
    );
    is_deeply \%read, { map { $_ => $is_closed } keys %read }, "read_only=$value";
}

subtest 'the fence is the strongest that the server has' => sub {
    like server('11.8.9')->guard_statements->{close_sql}, qr/, GLOBAL read_only = 1\z/, 'before 12';

    my $guard = server('12.0.2')->guard_statements;
    like $guard->{close_sql}, qr/, GLOBAL read_only = NO_LOCK_NO_ADMIN\z/, 'from 12';
    my $spared = ($guard->{clients_sql} =~ /NOT LIKE '(SET.*?)'/)[0] =~ s/%/.*/gr;
    like $_, qr/\A$spared\z/, "the guard does not end its own $_" for split /;/, $guard->{close_sql};
};

subtest 'it is eased with the seal, but never lifted or imposed' => sub {
    my $sent_after_unseal = sub ($version, $value) {
        my $server = server($version, { closed => $value });
        $server->unseal->get;
        return [grep { !/transaction_read_only/ } $server->{sent}->@*];
    };
    is_deeply $sent_after_unseal->('12.0.2', 'NO_LOCK_NO_ADMIN'), ['SET GLOBAL read_only = 1'], 'a closed server';
    is_deeply $sent_after_unseal->('12.0.2', 'OFF'),              [],                           'an open one';
    is_deeply $sent_after_unseal->('11.8.9', 1),                  [],                           'one without levels';
};

done_testing;
