#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The order in which arrangements reach a proxy that fails now and then.

use Test::More;
use Regent::Route::HAProxy::Hold;
use Regent::Route::Proxy;

package Flaky {
    use parent -norequire, 'Regent::Route::Proxy';
    use Class::Tiny qw(writer held is_broken);

    sub kind     ($self)    { return 'a proxy' }
    sub fault_in ($self, @) { return }
    sub look     ($self)    { return $self->is_broken ? Future->fail("no answer\n") : Future->done({}) }

    sub changes ($self, $, $arrangement) {
        return grep { defined $arrangement->{$_} && $arrangement->{$_} ne $self->$_ } qw(writer held);
    }

    sub apply ($self, $arrangement, @names) {
        $self->$_($arrangement->{$_}) for @names;
        return Future->done;
    }
}

my $proxy = Flaky->new(address => 'here', writer => 'old', held => 1, is_broken => 1);
$proxy->arrange({ writer => 'new', held => 0 })->get;
is $proxy->problem->{state}, 'failing', 'a publish fails';
$proxy->is_broken(0);
$proxy->arrange({ held => 0 })->get;
is_deeply [$proxy->writer, $proxy->held], ['new', 0],
    'the end of the hold does not let clients through to the old primary';

ok Regent::Route::HAProxy::Hold::has_deadlock($_), "HAProxy $_ is held by its rate"
    for qw(2.4.26 2.6.12-1+deb12u4 3.0.5);
ok !Regent::Route::HAProxy::Hold::has_deadlock($_), "HAProxy $_ by its frontend" for qw(2.6.20 3.0.11 3.1-dev2);

done_testing;
