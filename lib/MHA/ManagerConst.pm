package MHA::ManagerConst;

use v5.26;
use warnings;
use experimental 'signatures';

# The constant of this name that MHA hooks read. They replace VAR_CONNECT_TIMEOUT themselves.

our $SSH_OPT_CHECK =
    '-o StrictHostKeyChecking=no -o PasswordAuthentication=no -o BatchMode=yes -o ConnectTimeout=VAR_CONNECT_TIMEOUT';

1;
