//! Moves a sandbox's submodules along with the user's. Their files come in as edits, so only `HEAD` and the index move here.

use super::copy::WorkingCopy;
use super::guest_git::{host_ref, move_head_script};
use super::news;
use super::state::SyncState;
use crate::api::{Result, quoted};
use crate::workspace::commits::{Id, inner_heads};

/// Brings in the commit that the user has checked out in each submodule or other inner repository, if it is new.
pub async fn follow(copy: &WorkingCopy, state: &mut SyncState) {
    let followed = state.user_edits.followed.as_ref().filter(|followed| !followed.inner_heads.is_empty());
    let Some(known) = followed.map(|followed| followed.inner_heads.clone()) else { return };
    for (top, head) in Vec::from_iter(inner_heads(&state.view)) {
        let Some(&former) = known.get(&top).filter(|former| **former != head) else { continue };
        if state.following.offered_inner.insert(top.clone(), head) != Some(head)
            && let Err(error) = bring(copy, state, &top, former).await
        {
            let cause = error.message;
            copy.add_note(Some(format!(
                "the user's new commits in {} came in only as edits: {cause}",
                quoted(&top)
            )));
        }
    }
}

/// A submodule in which the agent has moved `HEAD` only gets the ref.
async fn bring(copy: &WorkingCopy, state: &mut SyncState, top: &str, former: Id) -> Result<()> {
    let news = news::read(copy, state, top, vec!["HEAD".into()], vec![former]).await?;
    let Some(&head) = news.tips.get("HEAD") else { return Ok(()) };
    let (name, moving) = (host_ref(None), move_head_script(former, head));
    let script = format!(
        "g update-ref {name} {head} || exit\ntest \"$(g rev-parse HEAD)\" = {former} || exit 0\n{moving}"
    );
    news::send(copy, top, &news, &script).await?;
    for followed in state.user_edits.followed.iter_mut() {
        followed.inner_heads.insert(top.into(), head);
    }
    copy.mark_for_checkpoint();
    news::mark_left_out(copy, top, &news.absent).await
}
